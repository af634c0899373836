from decodecli.cli.main import main

main()
