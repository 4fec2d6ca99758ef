// JupyterLab updates an output by its display id, which it forgets when the page is reloaded. The
// notebook's file would then keep the dashboard as it was before the reload. A dashboard's outputs
// carry that id in their metadata too, which is saved, so this plugin can still find them.
(() => {
  function updateOutputs(panel, message) {
    if (message.header.msg_type !== "update_display_data") return;
    const { data, metadata } = message.content;
    const id = metadata?.dtrain?.id;
    if (!id) return;
    for (const cell of panel.content.widgets) {
      const outputs = cell.model.outputs; // only code cells have any
      for (let index = 0; outputs && index < outputs.length; index++) {
        const saved = outputs.get(index).metadata.dtrain;
        // Opening a notebook whose cell had ended must not change it.
        if (saved?.id === id && !saved.final) {
          outputs.set(index, { output_type: "display_data", data, metadata });
        }
      }
    }
  }

  function watch(panel) {
    const messages = panel.sessionContext.iopubMessage;
    const listener = (_, message) => updateOutputs(panel, message);
    messages.connect(listener);
    return { isDisposed: false, dispose: () => messages.disconnect(listener) };
  }

  const plugin = {
    id: "dtrain_nb:outputs",
    autoStart: true,
    activate: (app) => void app.docRegistry.addWidgetExtension("Notebook", { createNew: watch }),
  };

  // What JupyterLab's builder would wrap the plugin in. With no imports, it needs no build.
  window._JUPYTERLAB = window._JUPYTERLAB || {};
  window._JUPYTERLAB.dtrain_nb = { init: () => {}, get: async () => () => plugin };
})();
