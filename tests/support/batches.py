from raylrl.training import batches


def examples_of(groups, settings, penalties=None, custom=None):
    """The examples of scored groups, with their group advantages."""
    batches.set_group_advantages(groups, settings, penalties, custom)
    return batches.examples_of(groups, settings)
