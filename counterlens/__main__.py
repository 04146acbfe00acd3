from counterlens.apps.cli.main import main

main()
