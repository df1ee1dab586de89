//! The command, as a user runs it.
#![cfg(feature = "host")]

mod audio;
mod device;
mod hub;
mod outputs;
mod resume;
mod workspace;

use std::fs;

use crate::workspace::Workspace;

const QUANTIZE: &str =
    "quantize model -o a.hexq --recipe 16a4w-block --windows 4 --window-len 64 --device cpu";
const EVAL: &str =
    "eval a.hexq --reference model --data text.jsonl --windows 2 --window-len 64 --json";

#[test]
fn from_a_model_to_a_reply() {
    let workspace = Workspace::new();
    assert!(workspace.succeeds("plan model").contains("at most"));
    assert!(workspace.succeeds(QUANTIZE).contains("Top-1 agreement"));
    let inspected = workspace.json("inspect a.hexq --json");
    assert_eq!(
        inspected["file_bytes"],
        fs::metadata(workspace.path("a.hexq")).unwrap().len()
    );
    assert!(inspected["report"]["kl"].as_f64().unwrap() < 0.05);
    assert!(
        workspace
            .succeeds("inspect a.hexq")
            .contains("int4 block 32")
    );

    fs::write(
        workspace.path("again.toml"),
        workspace.succeeds("inspect a.hexq --recipe"),
    )
    .unwrap();
    workspace.succeeds(
        &QUANTIZE
            .replace("a.hexq", "b.hexq")
            .replace("16a4w-block", "again.toml"),
    );
    assert!(
        fs::read(workspace.path("a.hexq")).unwrap() == fs::read(workspace.path("b.hexq")).unwrap()
    );

    assert!(
        workspace
            .command("setup")
            .env_remove("HEXQUANT_CACHE")
            .output()
            .unwrap()
            .status
            .success()
    );
    let [cpu, gpu, htp] =
        ["cpu", "gpu", "htp"].map(|device| workspace.json(&format!("{EVAL} --device {device}")));
    assert!(
        ["kl", "kl_se", "ppl", "ref_ppl", "top1"]
            .iter()
            .all(|key| cpu[key].is_f64())
    );
    assert!(
        [&gpu, &htp]
            .iter()
            .all(
                |other| (other["kl"].as_f64().unwrap() - cpu["kl"].as_f64().unwrap()).abs() < 1e-3
            )
    );
    assert!(htp["device"].as_str().unwrap().contains("emulator"));
    let [cpu, htp] = ["cpu", "htp"].map(|device| {
        workspace.succeeds(&format!(
            "run a.hexq --raw --prompt The --max-tokens 3 --device {device}"
        ))
    });
    assert!(cpu.len() > 3 && cpu == htp, "{cpu:?} and {htp:?}");

    workspace.succeeds("export a.hexq --to hf -o hf");
    workspace.succeeds("plan hf");
    workspace.succeeds("export a.hexq --to onnx -o onnx");
    assert!(
        ["prefill.onnx", "decode.onnx", "interface.json"]
            .iter()
            .all(|file| workspace.path("onnx").join(file).is_file())
    );
    workspace.refuses(
        "export a.hexq --to hf -o model",
        &["model already holds something"],
    );
}

#[test]
fn eval_compares_two_files_and_holds_them_to_a_limit() {
    let workspace = Workspace::quantized();
    workspace.succeeds(
        &QUANTIZE
            .replace("a.hexq", "b.hexq")
            .replace("16a4w-block", "16a8w"),
    );
    let both = EVAL
        .replace("a.hexq", "a.hexq b.hexq")
        .replace("--windows 2", "--windows 8");
    let found = workspace.json(&both);
    let [first, second] = [0, 1].map(|index| found["files"][index]["kl"].as_f64().unwrap());
    assert!(
        second < first
            && (found["difference"]["kl"].as_f64().unwrap() - (second - first)).abs() < 1e-9
    );
    assert!(
        workspace
            .succeeds(&both.replace(" --json", ""))
            .contains("b.hexq is closer to the original")
    );
    workspace.succeeds(&format!("{both} --max-kl {}", 1.01 * first));
    workspace.refuses(
        &format!("{both} --max-kl {}", 0.99 * first),
        &["a.hexq has a KL", "above --max-kl"],
    );
    workspace.edit("model/model.safetensors", |bytes| {
        *bytes.last_mut().unwrap() ^= 1
    });
    workspace.refuses(EVAL, &["is not the model that a.hexq was made from"]);
}

#[test]
fn a_folder_of_notes_calibrates_and_the_report_names_each_text() {
    let workspace = Workspace::new();
    fs::create_dir_all(workspace.path("notes/old/.git")).unwrap();
    fs::write(
        workspace.path("notes/old/a.MD"),
        "The mill stands by the river. ".repeat(99),
    )
    .unwrap();
    for unread in ["notes/old/.git/a.txt", "notes/a.png"] {
        fs::write(workspace.path(unread), [0xff, 0]).unwrap();
    }
    let report = workspace.succeeds(&format!("{QUANTIZE} --calib notes"));
    assert!(
        report.contains("On the built-in text")
            && report.contains("On a held-out part of your text"),
        "{report}"
    );
    assert!(
        workspace
            .succeeds("inspect a.hexq")
            .contains("8 windows of 64 tokens, 4 of them from the user's")
    );
    workspace.succeeds(&format!("{QUANTIZE} --calib notes --calib-only"));
    assert!(
        workspace
            .succeeds("inspect a.hexq")
            .contains("4 windows of 64 tokens, 4 of them")
    );
}

#[test]
fn a_missing_file_is_named() {
    let workspace = Workspace::new();
    workspace.refuses("quantize nowhere -o a.hexq", &["nowhere is not a folder"]);
    workspace.refuses(
        &format!("{QUANTIZE} --calib nowhere.txt"),
        &["nowhere.txt can't be read"],
    );
    workspace.refuses(
        "quantize model -o nowhere/a.hexq",
        &["nowhere/a.hexq can't be written"],
    );
    workspace.refuses(
        "run nowhere.hexq --prompt Hello",
        &["nowhere.hexq can't be read"],
    );
    workspace.refuses("plan model/nowhere", &["model/nowhere is not a folder"]);
    workspace.refuses(
        "plan model/model.safetensors",
        &["is a file", "Give the folder"],
    );
    fs::write(workspace.path("model.gguf"), "GGUF").unwrap();
    workspace.refuses("plan model.gguf", &["model.gguf is a GGUF file"]);
    fs::remove_file(workspace.path("model/tokenizer.json")).unwrap();
    workspace.refuses(QUANTIZE, &["tokenizer.json is missing"]);
}

#[test]
fn a_truncated_checkpoint_and_an_unsupported_architecture_are_named() {
    let workspace = Workspace::new();
    workspace.edit("model/model.safetensors", |bytes| bytes.truncate(200_000));
    workspace.refuses(
        QUANTIZE,
        &["model.safetensors", "truncated", "Download the file again"],
    );
    fs::write(
        workspace.path("model/config.json"),
        r#"{"model_type": "mamba"}"#,
    )
    .unwrap();
    workspace.refuses(
        QUANTIZE,
        &["config.json", "\"mamba\" architecture is not supported"],
    );
}

#[test]
fn a_failure_keeps_the_earlier_artifact() {
    let workspace = Workspace::new();
    workspace.succeeds(QUANTIZE);
    let earlier = fs::read(workspace.path("a.hexq")).unwrap();
    workspace.edit("model/model.safetensors", |bytes| {
        bytes.last_chunk_mut::<2>().unwrap().fill(0xff)
    });
    workspace.refuses(QUANTIZE, &["NaN"]);
    assert!(fs::read(workspace.path("a.hexq")).unwrap() == earlier);
    workspace.refuses(
        "quantize model -o text.jsonl",
        &["hexquant did not make it", "--force"],
    );
}

#[test]
fn a_damaged_artifact_is_named_by_every_command() {
    let workspace = Workspace::new();
    workspace.succeeds(QUANTIZE);
    let damages: [fn(&mut Vec<u8>); 2] =
        [|bytes| bytes[50_000] ^= 1, |bytes| bytes.truncate(90_000)];
    for damage in damages {
        workspace.edit("a.hexq", damage);
        for line in [
            "inspect a.hexq",
            "run a.hexq --prompt Hello",
            EVAL,
            "export a.hexq --to hf -o out",
            "export a.hexq --to onnx -o out",
        ] {
            workspace.refuses(line, &["a.hexq is damaged"]);
        }
    }
}

#[test]
fn a_ruined_model_is_saved_but_replaces_nothing_and_the_command_fails() {
    let workspace = Workspace::new();
    // The first value of the first tensor, the embedding table, becomes 4096 in bf16.
    workspace.edit("model/model.safetensors", |bytes| {
        let start = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
        bytes[start..start + 2].copy_from_slice(&[0x80, 0x45]);
    });
    fs::write(workspace.path("harsh.toml"), "default.type = '8a8w'").unwrap();
    let output = workspace
        .command(&QUANTIZE.replace("16a4w-block", "harsh.toml"))
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stdout).contains("Ruined"));
    assert_eq!(
        workspace.json("inspect a.hexq --json")["report"]["grade"],
        "ruined"
    );

    workspace.succeeds(&format!("{QUANTIZE} --no-report"));
    let earlier = fs::read(workspace.path("a.hexq")).unwrap();
    let output = workspace
        .command(&QUANTIZE.replace("16a4w-block", "harsh.toml"))
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("a.hexq is as it was"));
    assert!(fs::read(workspace.path("a.hexq")).unwrap() == earlier);
    assert_eq!(
        workspace.json("inspect a.ruined.hexq --json")["report"]["grade"],
        "ruined"
    );
}

#[test]
fn a_missing_or_tampered_runtime_is_explained() {
    let (workspace, cache) = (Workspace::new(), tempfile::tempdir().unwrap());
    workspace.succeeds(QUANTIZE);
    let fails = |line, phrase| {
        workspace.fails(
            workspace
                .command(line)
                .env_remove("HEXQUANT_LIBRARIES")
                .env("HEXQUANT_CACHE", cache.path()),
            &[phrase],
        );
    };
    fails(
        "run a.hexq --prompt Hello --device htp",
        "Run `hexquant setup",
    );
    fs::write(
        workspace.path("onnxruntime-1.32.0-cp312-cp312-manylinux_2_28_x86_64.whl"),
        "not the real one",
    )
    .unwrap();
    fails("setup --from .", "SHA-256");
    assert_eq!(cache.path().read_dir().unwrap().count(), 0);
}
