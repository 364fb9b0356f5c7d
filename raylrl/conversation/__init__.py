"""The `Conversation` type, and its parser for every format that data sets use, such as OpenAI's and ShareGPT's."""
