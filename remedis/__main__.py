"""`python -m remedis`."""

from remedis.cli.program import main

raise SystemExit(main())
