project:
  type: website

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    code-overflow: wrap
    grid:
      body-width: 1050px
      margin-width: 200px

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 2
    contents:
      - index.ipynb
      - section: Tutorials
        contents:
          - tutorials/quickstart.ipynb
          - tutorials/own_pictures.ipynb
          - tutorials/long_context.ipynb
          - tutorials/plan_memory.ipynb
      - section: Guide
        contents:
          - guide/reference.ipynb
          - guide/magics.ipynb
          - guide/errors.ipynb
          - guide/machines.ipynb
          - guide/sharding.ipynb
          - guide/sequence_parallel.ipynb
          - guide/checkpoints.ipynb
          - guide/checkpoint_format.ipynb
          - guide/training.ipynb
          - guide/objectives.ipynb
          - guide/pictures.ipynb
          - guide/dashboard.ipynb
          - guide/npu.ipynb
          - guide/helpers.ipynb
          - guide/easy_context.ipynb
          - guide/performance.ipynb
          - guide/architecture.ipynb
          - guide/families.ipynb
      - section: Source
        contents: api/**

metadata-files: [nbdev.yml]
