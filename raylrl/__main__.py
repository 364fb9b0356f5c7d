from raylrl.commands.cli import main

raise SystemExit(main())
