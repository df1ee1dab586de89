// One conversation, held with the quantized model and with the original side by side.

import type { Artifact, Device, Message, Model } from "hexquant";
import type { JSX } from "preact";
import { useRef, useState } from "preact/hooks";

export interface Tried {
  artifact: Artifact;
  /** Absent for a file that was dropped without its original. */
  openOriginal: (() => Promise<Model>) | undefined;
  device: Device | undefined;
}

interface Answer {
  text: string;
  failed?: boolean;
}

/** With the likeliest tokens, the two answers differ only where the models do. */
const COMPARED = { maxTokens: 160, temperature: 0, noThink: true };

export function Chat({ artifact, openOriginal, device }: Tried): JSX.Element {
  const sides = [
    { title: "Quantized", open: async (): Promise<Model> => artifact },
    ...(openOriginal ? [{ title: "Original", open: openOriginal }] : []),
  ];
  const [turns, setTurns] = useState<{ question: string; answers: Answer[] }[]>([]);
  const [running, setRunning] = useState<AbortController>();
  const field = useRef<HTMLInputElement>(null);

  const answer = async (side: number, question: string, signal: AbortSignal): Promise<void> => {
    const show = (shown: Answer): void =>
      setTurns((all) =>
        all.map((turn, index) =>
          index === turns.length ? { ...turn, answers: turn.answers.with(side, shown) } : turn,
        ),
      );
    const earlier = turns.filter(({ answers }) => !answers[side]?.failed);
    const messages: Message[] = earlier.flatMap((turn) => [
      { role: "user", content: turn.question },
      { role: "assistant", content: turn.answers[side]?.text ?? "" },
    ]);
    let text = "";
    try {
      for await (const piece of (await sides[side]?.open())?.generate(
        [...messages, { role: "user", content: question }],
        { ...COMPARED, device, signal },
      ) ?? []) {
        show({ text: (text += piece) });
      }
    } catch (error) {
      if (!signal.aborted) show({ text: (error as Error).message, failed: true });
    }
  };
  const ask = async (event: SubmitEvent): Promise<void> => {
    event.preventDefault();
    if (running) return running.abort();
    if (!field.current?.value.trim()) return;
    const [question, stop] = [field.current.value.trim(), new AbortController()];
    field.current.value = "";
    setRunning(stop);
    setTurns([...turns, { question, answers: sides.map(() => ({ text: "" })) }]);
    await Promise.all(sides.map((_, side) => answer(side, question, stop.signal)));
    setRunning(undefined);
  };
  return (
    <section class="card">
      <h3>{openOriginal ? "Ask it, beside the original" : "Ask it"}</h3>
      <div role="log" aria-busy={Boolean(running)} class="turns">
        {turns.map(({ question, answers }, index) => (
          <div key={index}>
            <p class="question">{question}</p>
            <div class="sides">
              {answers.map(({ text, failed }, side) => (
                <div key={side} class={failed ? "answer faint" : "answer"}>
                  <small>{sides[side]?.title}</small>
                  {text || (running ? "…" : "")}
                </div>
              ))}
            </div>
          </div>
        ))}
      </div>
      <form class="row" onSubmit={(event) => void ask(event)}>
        <input class="grow" ref={field} aria-label="Message" placeholder="Why is the sky blue?" />
        <button class="button">{running ? "Stop" : "Send"}</button>
      </form>
    </section>
  );
}
