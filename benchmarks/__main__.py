from benchmarks.command import EPILOG, command
from jaxloop.commands.app import run_alone

if __name__ == "__main__":
    run_alone(command, "python -m benchmarks", EPILOG)
