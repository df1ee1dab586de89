// The recipe editor. It is large, so it loads when it is first opened.

import { defaultKeymap, history, historyKeymap } from "@codemirror/commands";
import { HighlightStyle, StreamLanguage, syntaxHighlighting } from "@codemirror/language";
import { toml } from "@codemirror/legacy-modes/mode/toml";
import { lintGutter, setDiagnostics } from "@codemirror/lint";
import { Transaction } from "@codemirror/state";
import { EditorView, keymap, lineNumbers } from "@codemirror/view";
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

export function createEditor(parent: Element | null, onEdit: (text: string) => void): Editor {
  const view = new EditorView({
    parent: parent ?? undefined,
    extensions: [
      [
        lineNumbers(),
        lintGutter(),
        history(),
        keymap.of([...defaultKeymap, ...historyKeymap]),
        EditorView.lineWrapping,
      ],
      [
        StreamLanguage.define(toml),
        syntaxHighlighting(COLOURS),
        EditorView.contentAttributes.of({ "aria-label": "Recipe" }),
      ],
      EditorView.updateListener.of(({ docChanged, transactions, state }) => {
        if (docChanged && !transactions.some((each) => each.annotation(Transaction.remote)))
          onEdit(state.doc.toString());
      }),
    ],
  });
  return {
    show(insert, error) {
      // While it has the focus, what is typed is newer than what it is told.
      if (!view.hasFocus && view.state.doc.toString() !== insert) {
        view.dispatch({
          changes: { from: 0, to: view.state.doc.length, insert },
          annotations: Transaction.remote.of(true),
        });
      }
      const [, number, message] = /^recipe:(\d+): (.*)/s.exec(error ?? "") ?? [];
      const line = view.state.doc.line(Math.min(Number(number ?? 1), view.state.doc.lines));
      view.dispatch(
        setDiagnostics(
          view.state,
          message ? [{ from: line.from, to: line.to, severity: "error", message }] : [],
        ),
      );
    },
    destroy: () => view.destroy(),
  };
}
