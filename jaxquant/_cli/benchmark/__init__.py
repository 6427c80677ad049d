"""`jaxquant bench`: this package beside its peers, on this machine.

A suite (`suites.py`) lists cases. `runner.py` turns each contestant of a case into a batch of
calls, checks its results, and hands it to the clock. `results.py` makes ratios of the times, which
`report.py` prints and `record.py` stores.

To time torch code of your own by the same method:

    from jaxquant._cli.benchmark.clock import calls_per_batch, device_times
    from jaxquant._cli.benchmark.torch_batches import TRACER, graph_batch

    argument_sets = [make_arguments() for _ in range(calls_per_batch(bytes_read_by_one_call))]
    batches = [graph_batch(function, argument_sets) for function in functions]
    results = batches[0].run()  # one for each argument set
    microseconds = [timing.microseconds for timing in device_times(batches, TRACER)]
"""
