"""Programs, graded by hidden tests in the sandbox."""
