// The exact commands that take the file to the user's own Snapdragon.

import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { Select } from "./parts.js";

const CHIPS = {
  SM8550: "Snapdragon 8 Gen 2",
  SM8650: "Snapdragon 8 Gen 3",
  SM8750: "Snapdragon 8 Elite",
  SM8845: "Snapdragon 8 Gen 5",
  SM8850: "Snapdragon 8 Elite Gen 5",
  SC8380XP: "Snapdragon X Elite",
  QCS9100: "QCS9100",
};
const PLATFORMS = {
  android: "An Android phone",
  "windows-arm64": "A Windows laptop",
  "linux-arm64": "A Linux board",
  emulator: "None: the emulator, on x86-64 Linux",
};

export function Deploy({ file, codec }: { file: string; codec: boolean }): JSX.Element {
  const [chip, setChip] = useState<keyof typeof CHIPS>("SM8650");
  const [platform, setPlatform] = useState<keyof typeof PLATFORMS>("android");
  const [copied, setCopied] = useState("");
  const use = codec ? `encode ${file} speech.wav -o codes.npy` : `chat ${file}`;
  const bundle = `hexquant bundle ${file} --target ${platform} --soc ${chip} -o bundle`;
  const commands = {
    android: [
      "hexquant setup",
      "hexquant setup --target android --from DIR_OF_AAR_FILES",
      `${bundle} --adb`,
    ],
    "windows-arm64": ["hexquant setup", `hexquant ${use}`],
    "linux-arm64": [
      "hexquant setup",
      "hexquant setup --target linux-arm64",
      bundle,
      "# Copy the folder to the board, and there:",
      "sh bundle/run.sh",
    ],
    emulator: ["hexquant setup", `hexquant ${use} --device htp --soc ${chip}`],
  }[platform].join("\n");
  return (
    <section class="card">
      <h3>Run it on your Snapdragon</h3>
      <div class="fields">
        <Select label="Device" value={platform} options={PLATFORMS} onChange={setPlatform} />
        {platform !== "windows-arm64" && (
          <Select label="Chip" value={chip} options={CHIPS} onChange={setChip} />
        )}
      </div>
      <pre tabIndex={0} class="commands">
        {commands}
      </pre>
      <div class="row apart">
        <span class="faint">
          The runner has been tested on Qualcomm’s emulator, and not yet on a device.
        </span>
        <button
          class="button small"
          onClick={() =>
            void navigator.clipboard?.writeText(commands).then(() => setCopied(commands))
          }
        >
          {copied === commands ? "Copied" : "Copy"}
        </button>
      </div>
    </section>
  );
}
