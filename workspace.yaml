load_from:
  - python_module:
      module_name: coach_pipeline.definitions
      location_name: coach
