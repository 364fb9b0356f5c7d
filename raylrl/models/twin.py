from raylrl.models.miniature import miniature_fault as twin_fault  # noqa: F401
