//! A codec, from the command.

use std::fs;

use crate::workspace::{Workspace, fixture};

#[test]
fn audio_goes_to_codes_and_back_on_every_device() {
    let workspace = Workspace::new().with_codec();
    let inspected = workspace.succeeds("inspect codec.hexq");
    assert!(inspected.contains("Decoder SQNR"), "{inspected}");
    for device in ["cpu", "cpu --stream", "gpu", "htp"] {
        let wrote = workspace.succeeds(&format!(
            "encode codec.hexq tone.flac -o a.npy --codebooks 3 --device {device}"
        ));
        assert!(wrote.contains("125 frames of 3 codebooks"), "{wrote}");
        workspace.succeeds(&format!(
            "decode codec.hexq a.npy -o a.wav --device {device}"
        ));
        let wav = hound::WavReader::open(workspace.path("a.wav")).unwrap();
        assert_eq!(wav.spec().sample_rate, 24_000);
        assert_eq!(wav.len(), 6000);
    }
    fs::create_dir(workspace.path("clips")).unwrap();
    fs::copy(fixture("tone.mp3"), workspace.path("clips/TONE.MP3")).unwrap();
    fs::write(workspace.path("clips/notes.txt"), "Not audio.").unwrap();
    let eval_on = |device: &str| {
        let line = format!("eval codec.hexq --data clips --json --device {device} --reference");
        let output = workspace
            .command(&line)
            .arg(fixture("kyutai"))
            .output()
            .unwrap();
        serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap()
    };
    let cpu = eval_on("cpu");
    let htp = eval_on("htp");
    assert!(cpu["first_code_agreement"].is_f64());
    assert!(cpu["code_agreement"].is_f64());
    let gap = cpu["sqnr_db"].as_f64().unwrap() - htp["sqnr_db"].as_f64().unwrap();
    assert!(gap.abs() < 1.0, "{cpu} and {htp}");

    workspace.succeeds("export codec.hexq --to onnx -o onnx");
    workspace.succeeds("compile codec.hexq --soc SM8750 --codebooks 3 -o compiled");
    workspace.succeeds("decode compiled a.npy -o b.wav");
    workspace.succeeds("verify codec.hexq compiled");
    workspace.succeeds("verify codec.hexq");
    workspace.refuses(
        "encode compiled tone.flac -o b.npy --codebooks 8",
        &["compiled with --codebooks 3"],
    );
}

#[test]
fn bad_audio_and_bad_codes_are_named_and_cost_nothing() {
    let workspace = Workspace::quantized().with_codec();
    fs::write(workspace.path("empty.wav"), "").unwrap();
    fs::copy(fixture("codes.npy"), workspace.path("wide.npy")).unwrap();
    workspace.refuses(
        "encode codec.hexq empty.wav -o a.npy",
        &["empty.wav is empty"],
    );
    workspace.refuses(
        "encode codec.hexq tone.flac -o tone.flac",
        &["tone.flac exists, and hexquant did not make it"],
    );
    workspace.refuses(
        "encode codec.hexq tone.flac -o a.npy --codebooks 0",
        &["1 to 8 codebooks"],
    );
    workspace.refuses(
        "decode codec.hexq wide.npy -o a.wav",
        &["wide.npy", "code 2047", "0 to 63"],
    );
    workspace.refuses("decode codec.hexq wide.npy -o a.mp3", &["only WAV"]);
    workspace.refuses(
        "encode a.hexq tone.flac -o a.npy",
        &["a.hexq", "language model"],
    );
    workspace.refuses(
        "run codec.hexq --prompt Hello",
        &["codec.hexq", "audio codec"],
    );
    workspace.edit("tone.flac", |bytes| bytes.truncate(1500));
    workspace.refuses(
        "encode codec.hexq tone.flac -o a.npy",
        &["tone.flac is damaged or cut short"],
    );
}
