project:
  type: website

format:
  html:
    theme: [cosmo, styles.scss]
    html-math-method: mathml  # MathJax would load from the web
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
          - tutorials/steering.ipynb
          - tutorials/own_images.ipynb
          - tutorials/big_model.ipynb
          - tutorials/video.ipynb
          - tutorials/chat.ipynb
          - tutorials/long_context.ipynb
          - tutorials/ddpm.ipynb
          - tutorials/dpo.ipynb
          - tutorials/reward.ipynb
          - tutorials/plan_memory.ipynb
      - section: First steps
        contents:
          - guide/choosing.ipynb
          - guide/magics.ipynb
          - guide/errors.ipynb
          - guide/training.ipynb
          - guide/dashboard.ipynb
          - guide/steering.ipynb
          - guide/overnight.ipynb
      - section: Models
        contents:
          - guide/loading.ipynb
          - guide/adapters.ipynb
          - guide/sharding.ipynb
          - guide/sequence_parallel.ipynb
          - guide/checkpoints.ipynb
      - section: Diffusion
        contents:
          - guide/images.ipynb
          - guide/objectives.ipynb
          - guide/families.ipynb
      - section: Language
        contents:
          - guide/text.ipynb
          - guide/language_loss.ipynb
      - section: Post-training
        contents:
          - guide/post_training.ipynb
          - guide/dmd.ipynb
      - section: Where it runs
        contents:
          - guide/machines.ipynb
          - guide/npu.ipynb
          - guide/migrating.ipynb
      - section: Reference
        contents:
          - guide/reference.ipynb
          - guide/performance.ipynb
          - guide/checkpoint_format.ipynb
          - guide/architecture.ipynb
      - section: Source
        contents: api/**

metadata-files: [nbdev.yml]
