from deixis.cli.main import main

main()
