// The recipe editor. It is large, so it loads when it is first opened.

import { defaultKeymap, history, historyKeymap } from "@codemirror/commands";
import { HighlightStyle, StreamLanguage, syntaxHighlighting } from "@codemirror/language";
import { toml } from "@codemirror/legacy-modes/mode/toml";
import { type Diagnostic, lintGutter, setDiagnostics } from "@codemirror/lint";
import { type Text, Transaction } from "@codemirror/state";
import { EditorView, keymap, lineNumbers, type ViewUpdate } from "@codemirror/view";
import { tags } from "@lezer/highlight";

export interface Editor {
  /** An error that begins with `recipe:LINE:` is shown on that line. */
  show(text: string, error: string | undefined): void;
  destroy(): void;
}

const COLOURS = HighlightStyle.define([
  { tag: tags.comment, color: "var(--faint)" },
  { tag: [tags.string, tags.number], color: "var(--accent)" },
  { tag: tags.atom, fontWeight: "600" },
]);

/** Changes that `show` makes are marked as remote, which tells them from the user's. */
function isUsersEdit({ docChanged, transactions }: ViewUpdate): boolean {
  return docChanged && !transactions.some((each) => each.annotation(Transaction.remote));
}

function diagnosticsOf(error: string | undefined, text: Text): Diagnostic[] {
  const [, lineNumber, message] = /^recipe:(\d+): (.*)/s.exec(error ?? "") ?? [];
  if (!message) return [];
  // The text may have been shortened since the error was found.
  const line = text.line(Math.min(Number(lineNumber), text.lines));
  return [{ from: line.from, to: line.to, severity: "error", message }];
}

export function createEditor(parent: HTMLElement, onEdit: (text: string) => void): Editor {
  const view = new EditorView({
    parent,
    extensions: [
      lineNumbers(),
      lintGutter(),
      history(),
      keymap.of([...defaultKeymap, ...historyKeymap]),
      EditorView.lineWrapping,
      StreamLanguage.define(toml),
      syntaxHighlighting(COLOURS),
      EditorView.contentAttributes.of({ "aria-label": "Recipe" }),
      EditorView.updateListener.of((update) => {
        if (isUsersEdit(update)) onEdit(update.state.doc.toString());
      }),
    ],
  });
  return {
    show(text, error) {
      // While the editor has the focus, what is typed there is newer than `text`.
      if (!view.hasFocus && view.state.doc.toString() !== text) {
        view.dispatch({
          changes: { from: 0, to: view.state.doc.length, insert: text },
          annotations: Transaction.remote.of(true),
        });
      }
      const diagnostics = diagnosticsOf(error, view.state.doc);
      view.dispatch(setDiagnostics(view.state, diagnostics));
    },
    destroy: () => view.destroy(),
  };
}
