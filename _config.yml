title: "Solomon: The Transformer, Built From the Paper"
author: the Solomon authors
copyright: "2026"
only_build_toc_files: true
exclude_patterns: [_build, .venv, .git, ".*", "**.ipynb_checkpoints", tests, my_chapters, README.md]

execute:
  execute_notebooks: "off"  # `make chapters` stores the outputs, and `make test` checks them
  stderr_output: warn

html:
  home_page_in_navbar: true

launch_buttons:
  binderhub_url: ""
  colab_url: ""

sphinx:
  recursive_update: true
  extra_extensions:
    - sphinx-mathjax-offline
  local_extensions:  # each with the folder from which it is imported
    book.tools.extension: .
    book.tools.views: .
    book.tools.downloads: .
  config:
    html_context: {default_mode: auto}
    html_scaled_image_link: false  # a phone shows the bare file smaller than the page does
    html_static_path: [book/static]
    templates_path: [book/templates]
    html_theme_options: {navbar_persistent: []}
    myst_heading_anchors: 3
    myst_heading_slug_func: book.helpers.sections.anchor_of
    nb_merge_streams: true
    nb_mime_priority_overrides:  # a page has no kernel for a widget to talk to
      - [html, application/vnd.jupyter.widget-view+json, null]
    nb_render_markdown_format: myst
    nb_code_prompt_show: Show the code
    nb_code_prompt_hide: Hide the code
