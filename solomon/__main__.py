"""`python -m solomon` is the `solomon` command."""

from solomon.command import main

raise SystemExit(main())
