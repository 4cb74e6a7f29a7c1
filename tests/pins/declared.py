"""Where today's code keeps the keywords that its public functions take, and its flags."""

from click.testing import CliRunner

from tokpack.builders import BY_NAME
from tokpack.cli import app
from tokpack.engines.engine import Engine
from tokpack.output.options import OutputOptions
from tokpack.processors.flags import ProcessorFlags
from tokpack.recipes.export import Export
from tokpack.vocab.options import VocabOptions


def declared_options():
    return {name: builder.RECIPE.declared() for name, builder in BY_NAME.items()} | {
        "build": OutputOptions.declared(),
        "export": Export.declared(),
        "select_vocab": VocabOptions.declared(),
        "stats": Engine.declared(),
        "a recipe file's processors": ProcessorFlags.declared(),
    }


def help_text(command):
    result = CliRunner().invoke(app, [*command.split(), "--help"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output
