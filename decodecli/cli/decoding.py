"""The course that `run` and `compare` share."""

from collections.abc import Sequence

from decodecli.cli.delivery import Delivery, load_workbench, model_name
from decodecli.cli.destination import Destination
from decodecli.cli.inputs import read_prompts, stdin_holds_input
from decodecli.cli.options import InputOptions, ModelOptions, OutputOptions
from decodecli.cli.terminal import say
from decodecli.profiles.profile import Profile
from decodecli.render.compare_view import CompareView
from decodecli.render.run_view import RunView


def decode(
    profiles: Sequence[Profile],
    model: ModelOptions,
    inputs: InputOptions,
    output: OutputOptions,
    *,
    comparing: bool,
    isolate: bool = False,
    tree: bool = False,
) -> int:
    name = model_name(model, profiles)
    prompts = read_prompts(inputs, profiles)
    with Destination(output.out, overwrite=output.overwrite) as destination:
        chosen = destination.choose_format(output.output_format, "table" if comparing else "text", tree=tree)
        outputs_of = {profile.name: profile.outputs for profile in profiles}
        delivery = Delivery(destination, chosen, prompts, outputs_of)
        bench = load_workbench(model, name)
        if isolate:  # or the first profile would pay for warming the model up
            list(bench.generate([[0]], {"strategy": "greedy", "max_new_tokens": 2}))
            bench._counts.passes = bench._counts.rows = 0
        outputs = bench.generate(
            prompts,
            profiles,
            alternatives=output.alternatives,
            truncate=inputs.truncate,
            isolate=isolate,
            _watch=delivery.watch,
            _traced=tree,
        )

        layout = delivery.console, sum(outputs_of.values()), delivery.totals(bench)
        many = delivery.source is not None
        if comparing or tree:
            status = delivery.deliver(
                outputs, CompareView(*layout, many=many, full=output.full, isolated=isolate, tree=tree)
            )
        else:
            status = delivery.deliver(outputs, RunView(*layout, many=many, full=output.full))

    if chosen == "table" and (inputs.argument, inputs.prompt) != (None, None) and stdin_holds_input():
        say("standard input was left unread; to use it, drop the argument and pass --template 'Summarise: {prompt}'")
    return status
