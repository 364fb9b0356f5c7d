from raylrl.cli import main

raise SystemExit(main())
