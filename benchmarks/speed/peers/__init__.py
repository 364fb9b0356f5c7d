"""The other trainers that raylrl is compared with. `Bench.run_peer` starts each as a script."""
