// One conversation, held with the quantized model and with the original side by side.

import type { Artifact, Device, Message, Model } from "hexquant";
import type { JSX } from "preact";
import { useRef, useState } from "preact/hooks";
import { messageOf } from "./format.js";

/** The models that the user can try. */
export interface Tried {
  artifact: Artifact;
  /** This is undefined for a file that was dropped without its original. */
  openOriginal: (() => Promise<Model>) | undefined;
  device: Device | undefined;
}

interface Side {
  title: string;
  open(): Promise<Model>;
}

interface Answer {
  text: string;
  failed?: boolean;
}

interface Turn {
  question: string;
  /** Each side has one answer. */
  answers: Answer[];
}

/** With the likeliest tokens, the two answers differ only where the models do. */
const REPLY_OPTIONS = { maxTokens: 160, temperature: 0, noThink: true };

/** The conversation as one side has had it, without the turns at which it failed. */
function historyOf(turns: Turn[], sideIndex: number): Message[] {
  const messages: Message[] = [];
  for (const { question, answers } of turns) {
    const answer = answers[sideIndex];
    if (!answer || answer.failed) continue;
    messages.push({ role: "user", content: question });
    messages.push({ role: "assistant", content: answer.text });
  }
  return messages;
}

function withLastAnswer(turns: Turn[], sideIndex: number, answer: Answer): Turn[] {
  const last = turns.at(-1);
  if (!last) return turns;
  const answers = last.answers.with(sideIndex, answer);
  return turns.with(turns.length - 1, { ...last, answers });
}

export function Chat({ artifact, openOriginal, device }: Tried): JSX.Element {
  const sides: Side[] = [{ title: "Quantized", open: async () => artifact }];
  if (openOriginal) sides.push({ title: "Original", open: openOriginal });
  const [turns, setTurns] = useState<Turn[]>([]);
  const [running, setRunning] = useState<AbortController>();
  const field = useRef<HTMLInputElement>(null);

  const answer = async (
    side: Side,
    sideIndex: number,
    question: string,
    signal: AbortSignal,
  ): Promise<void> => {
    const show = (shown: Answer): void => setTurns((all) => withLastAnswer(all, sideIndex, shown));
    const messages = [...historyOf(turns, sideIndex), { role: "user", content: question }];
    try {
      const model = await side.open();
      let text = "";
      for await (const piece of model.generate(messages, { ...REPLY_OPTIONS, device, signal })) {
        text += piece;
        show({ text });
      }
    } catch (error) {
      if (!signal.aborted) show({ text: messageOf(error), failed: true });
    }
  };

  const ask = async (question: string): Promise<void> => {
    const stop = new AbortController();
    setRunning(stop);
    setTurns([...turns, { question, answers: sides.map(() => ({ text: "" })) }]);
    await Promise.all(sides.map((side, index) => answer(side, index, question, stop.signal)));
    setRunning(undefined);
  };

  // The form's one button sends a question, or stops the answers to the last.
  const submit = (event: SubmitEvent): void => {
    event.preventDefault();
    if (running) return running.abort();
    if (!field.current) return;
    const question = field.current.value.trim();
    if (!question) return;
    field.current.value = "";
    void ask(question);
  };

  const placeholder = running ? "…" : "";
  return (
    <section class="card">
      <h3>{openOriginal ? "Ask it, beside the original" : "Ask it"}</h3>
      <div role="log" aria-busy={Boolean(running)} class="turns">
        {turns.map(({ question, answers }, turnIndex) => (
          <div key={turnIndex}>
            <p class="question">{question}</p>
            <div class="sides">
              {answers.map(({ text, failed }, sideIndex) => (
                <div key={sideIndex} class={failed ? "answer faint" : "answer"}>
                  <small>{sides[sideIndex]?.title}</small>
                  {text || placeholder}
                </div>
              ))}
            </div>
          </div>
        ))}
      </div>
      <form class="row" onSubmit={submit}>
        <input class="grow" ref={field} aria-label="Message" placeholder="Why is the sky blue?" />
        <button class="button">{running ? "Stop" : "Send"}</button>
      </form>
    </section>
  );
}
