from paxml_exps.cli.app import main

main()
