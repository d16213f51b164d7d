from vecexec.cli import main

raise SystemExit(main())
