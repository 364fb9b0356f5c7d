"""The tokens that the engines return. Their samplers run on the card, and what those give is then replaced.

A reply is a few random tokens, or a random text that matches its request's pattern, so that a judge's verdicts parse.
$STAND_IN_REPLIES may hold a JSON object of further replies, each under a phrase of the prompts that are to get it.
"""

import json
import os
import random
from re import _parser as regex

LONGEST_RANDOM_REPLY = 12
ORDINARY_TOKENS = range(3, 256)  # The tests' tokenizers have their special tokens first, and then one for each byte.


def scripted_reply(prompt_ids, pattern, tokenizer, min_tokens, seed):
    chance, prompt = random.Random(seed), tokenizer.decode(prompt_ids)
    replies_by_phrase = json.loads(os.environ.get("STAND_IN_REPLIES", "{}"))
    matching_replies = [reply for phrase, reply in replies_by_phrase.items() if phrase in prompt]
    if pattern:
        tokens = tokenizer.encode(text_matching(regex.parse(pattern), chance), add_special_tokens=False)
    elif matching_replies:
        tokens = tokenizer.encode(matching_replies[0], add_special_tokens=False)
    else:
        tokens = chance.choices(ORDINARY_TOKENS, k=min_tokens + chance.randint(1, LONGEST_RANDOM_REPLY))
    return [*tokens, tokenizer.eos_token_id]


def text_matching(parts, chance):
    """As short as the parsed pattern allows, with a random choice wherever it has alternatives."""
    text = ""
    for kind, value in parts:
        if kind is regex.LITERAL:
            text += chr(value)
        elif kind in (regex.NOT_LITERAL, regex.ANY):
            text += "x"
        elif kind is regex.IN:
            text += character_among(value, chance)
        elif kind is regex.BRANCH:
            text += text_matching(chance.choice(value[1]), chance)
        elif kind is regex.SUBPATTERN:
            text += text_matching(value[-1], chance)
        elif kind in (regex.MAX_REPEAT, regex.MIN_REPEAT):
            least, _, repeated = value
            text += least * text_matching(repeated, chance)
        else:
            raise ValueError(f"The stand-in cannot write a text for a pattern with {kind}.")
    return text


def character_among(members, chance):
    if members[0][0] is regex.NEGATE:
        return "x"
    kind, value = chance.choice(members)
    if kind is regex.RANGE:
        return chr(chance.randint(*value))
    return text_matching([(kind, value)], chance)


def script_vllm(scheduler_class):
    """The scheduler gets a token for each request whose prompt a step has finished."""
    schedule = scheduler_class.schedule
    update_from_output = scheduler_class.update_from_output

    def schedule_and_note(self, *arguments, **options):
        step = schedule(self, *arguments, **options)
        step.sampling_ids = [name for name in step.num_scheduled_tokens if not self.requests[name].is_prefill_chunk]
        return step

    def update_with_tokens(self, step, output):
        for name in step.sampling_ids:
            request = self.requests.get(name)
            if request is not None and not request.is_finished():
                output.sampled_token_ids[output.req_id_to_index[name]] = [next_token(self, request)]
        return update_from_output(self, step, output)

    def next_token(scheduler, request):
        if not hasattr(request, "script"):
            sampling = request.sampling_params
            pattern = sampling.structured_outputs.regex if sampling.structured_outputs else None
            tokenizer = scheduler.structured_output_manager.tokenizer
            request.script = scripted_reply(
                request.prompt_token_ids, pattern, tokenizer, sampling.min_tokens, sampling.seed
            )
        return request.script[request.num_output_tokens]

    scheduler_class.schedule = schedule_and_note
    scheduler_class.update_from_output = update_with_tokens


def script_decoder(decoder_class):
    """The transformers engine draws from logits on the CPU, in which only the scripted token is possible."""
    import torch
    from transformers import AutoTokenizer

    sample = decoder_class._sample
    distribution = decoder_class._distribution

    def sample_by_script(self, streams, logits):
        logits = distribution(self, streams, logits)
        sample(self, streams, scripted_logits(self, streams) if logits.is_cuda else logits)

    def scripted_logits(decoder, streams):
        if not hasattr(decoder, "tokenizer"):
            decoder.tokenizer = AutoTokenizer.from_pretrained(decoder.model.name_or_path)
        logits = torch.full((len(streams), len(decoder.tokenizer)), -torch.inf)
        for row, stream in enumerate(streams):
            if not hasattr(stream, "script"):
                prompt = stream.request.prompt_ids
                pattern = stream.request.pattern
                sampling = stream.request.sampling
                seed = stream.random.random()
                stream.script = scripted_reply(prompt, pattern, decoder.tokenizer, sampling.min_tokens, seed)
            logits[row, stream.script[len(stream.completion.token_ids)]] = 0
        return logits

    decoder_class._sample = sample_by_script
    decoder_class._distribution = lambda self, streams, logits: logits  # `sample_by_script` has applied it.
