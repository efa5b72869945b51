float:
  any: &batchivf
  - name: batchivf
    module: ann_benchmarks.algorithms.batchivf
    constructor: BatchIvf
    docker_tag: ann-benchmarks-batchivf
    disabled: false
    base_args: ['@metric']
    run_groups:
      default:
        args: {}
        arg_groups: [{quantizer: auto}]
        query_args: [[0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999]]
bit:
  hamming: *batchivf
