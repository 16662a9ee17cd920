# The JSON Schema (draft 2020-12) of a suite file.
$defs:
  count: &count {type: integer, minimum: 1}
  names: &names {type: array, items: {type: string}, uniqueItems: true}
  mapping: &mapping {type: object, propertyNames: {type: string}}
  numbers: &numbers {<<: *mapping, additionalProperties: {type: number}}
  agent:
    type: [object, "null"]
    additionalProperties: false
    properties: &options
      algo: {type: string}
      envs: {<<: *names, minItems: 1}
      seeds: {type: [integer, array], minimum: 1, items: {type: integer, minimum: 0}, minItems: 1, uniqueItems: true}
      steps: *count
      settings: *mapping
      evaluations: *count
      eval_episodes: *count
type: object
required: [groups]
additionalProperties: false
properties:
  title: {type: string}
  about: {type: string}
  baseline: {type: string}
  levels: *numbers
  published: {<<: *mapping, additionalProperties: *numbers}
  figures: {<<: *mapping, additionalProperties: *names}
  groups:
    type: array
    minItems: 1
    items:
      type: object
      required: [agents]
      additionalProperties: false
      properties:
        <<: *options
        agents: {<<: *mapping, minProperties: 1, additionalProperties: {$ref: "#/$defs/agent"}}
  # Only the repository's `python -m benchmark` reads these.
  scored_as: {<<: *mapping, additionalProperties: *names}
  table_1: *mapping
  noise_sweep: *names
  theorems: {type: boolean}
