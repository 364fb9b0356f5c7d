"""Text2Chart (arXiv 2410.04064): a coder and a describer, trained together with PPO."""
