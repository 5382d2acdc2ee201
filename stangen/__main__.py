from stangen.cli import main

main(prog_name="stangen")
