//! Nothing of the user's is lost, whatever the output's name and however the command ends.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use hexquant_qnn::files::names_in;

use crate::workspace::{Workspace, fixture};
use crate::{EVAL, QUANTIZE};

#[test]
fn only_what_hexquant_made_is_replaced_unless_it_is_forced() {
    let workspace = Workspace::new().with_codec();
    let check = |line: &str, output: &str, users_file: &[u8]| {
        fs::write(workspace.path(output), users_file).unwrap();
        workspace.refuses(line, &[output, "hexquant did not make it", "--force"]);
        assert_eq!(fs::read(workspace.path(output)).unwrap(), users_file);
        workspace.succeeds(&format!("{line} --force"));
        workspace.succeeds(line);
    };
    let made_by_numpy = fs::read(fixture("codes.npy")).unwrap();
    let recording = b"RIFF and then a recording";
    check(QUANTIZE, "a.hexq", b"My notes");
    check(
        "encode codec.hexq tone.flac -o a.npy",
        "a.npy",
        &made_by_numpy,
    );
    check("decode codec.hexq a.npy -o a.wav", "a.wav", recording);
    workspace.succeeds("encode codec.hexq a.wav -o a.npy");
}

#[test]
fn an_output_may_be_a_link_or_the_current_folder() {
    let workspace = Workspace::quantized();
    for folder in ["here", "there"] {
        fs::create_dir(workspace.path(folder)).unwrap();
    }
    let mut inside = workspace.command("export ../a.hexq --to hf -o .");
    inside.current_dir(workspace.path("here"));
    assert!(inside.output().unwrap().status.success());
    std::os::unix::fs::symlink("there", workspace.path("link")).unwrap();
    workspace.succeeds("export a.hexq --to hf -o link");
    let exported = names_in(&workspace.path("here"));
    assert!(exported.contains(&"config.json".into()));
    assert!(!exported.iter().any(|name| name.contains("partial")));
    assert_eq!(names_in(&workspace.path("there")), exported);

    std::os::unix::fs::symlink("a.hexq", workspace.path("latest.hexq")).unwrap();
    let through_link = QUANTIZE.replace("a.hexq", "latest.hexq");
    workspace.succeeds(&format!("{through_link} --seed 7"));
    let inspected = workspace.json("inspect a.hexq --json");
    assert_eq!(inspected["provenance"]["seed"], 7);
}

#[test]
fn an_interrupt_leaves_nothing_behind() {
    let workspace = Workspace::quantized();
    let temporary = workspace.path("temporary");
    fs::create_dir(&temporary).unwrap();
    // It has its scratch folder by the time that it says what it is doing.
    let mut command = workspace.command("verify a.hexq");
    let mut child = command
        .env("TMPDIR", &temporary)
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with("Verifying")));
    Command::new("kill")
        .args(["-TERM", &child.id().to_string()])
        .status()
        .unwrap();
    assert!(
        matches!(child.wait().unwrap().code(), Some(0 | 130)),
        "it was killed before it could tidy up"
    );
    assert_eq!(names_in(&temporary), Vec::<String>::new());
}

#[test]
fn closed_streams_change_no_exit_status() {
    let workspace = Workspace::new();
    let closed = || {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        writer
    };
    for (line, status) in [
        (QUANTIZE, 0),
        ("run a.hexq --prompt Hello --max-tokens 4", 0),
        (&format!("{EVAL} --max-kl 0"), 1),
        ("doctor --libraries nowhere", 1),
    ] {
        let found = workspace
            .command(line)
            .stdout(closed())
            .stderr(closed())
            .status()
            .unwrap();
        assert_eq!(found.code(), Some(status), "{line}");
    }
}
