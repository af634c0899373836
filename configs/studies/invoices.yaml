# Compares two templates for extracting JSON, with and without a schema. From the project's folder:
#   decode sweep --study configs/studies/invoices.yaml
# Each key is a flag of `decode sweep`, and a flag overrides it. Try adding --wrong, --shots 2 or --report table.tex.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: invoices.jsonl  # A model invented these invoices and their references. Paths are relative to this file.
template:  # Each name stands for its template in the results.
  bare: "{text}"
  asked: |-
    Give the vendor, total and currency of this invoice as JSON.
    {text}
profile:
  - greedy
  - extends: greedy  # This profile needs the extra `grammar`.
    name: schema
    json_schema:
      type: object
      properties: {vendor: {type: string}, total: {type: number}, currency: {enum: [EUR, GBP, USD]}}
      required: [vendor, total, currency]
      additionalProperties: false
max_new_tokens: 48
seed: 0
grade: json  # Each reference is an object, so the report scores every field as well as the whole.
