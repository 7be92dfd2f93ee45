from latechunk_cli import main

raise SystemExit(main())
