"""The measurements behind the docs. Run one from the repository's root as `python -m benchmarks.NAME --help`.

Each of these prints its results as Markdown tables, in the form that the docs hold:

    peers            onelook beside llama.cpp, ik_llama.cpp and OpenVINO (`make bench`)
    breakdown        where a request's time goes, and how much of it is serial
    savings          what the prefix tree, the kernels and int8 are each worth
    orders           the cost of asking in several orders
    breadth          small and large requests through Python, HTTP and the CLI
    decode           text generation
    startup          from the start of a process to its answer
    http_load        the server's overhead, throughput and memory
    batch_files      `onelook batch`
    replicas         replicas on Ray Serve
    costly           small bodies that ask for much work
    judging          `onelook eval` and `onelook calibrate`
    agent            the interfaces for agents
    train            `onelook train`
    host             from a request's bytes to the first kernel
    gpu              the CUDA path against its targets
    gpu_peer         the CUDA path beside Flide
    accuracy         the accuracy gate, against Transformers + PEFT
    trained_weights  the integer kernels on trained weights

They share `arguments`, `models` (with `twin`), `timing`, `servers`, `tables`, `workloads`, `traffic`, `profiler` and
`oracle`. A new benchmark is one more module with a `main()`.
"""
