//! Nothing of the user's is lost, whatever the output's name and however the command ends.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use hexquant_qnn::files::names_in;

use crate::workspace::Workspace;
use crate::{EVAL, QUANTIZE};

#[test]
fn only_what_hexquant_made_is_replaced_unless_it_is_forced() {
    let workspace = Workspace::new().with_codec();
    let numpys = fs::read(crate::workspace::fixture("codes.npy")).unwrap();
    for (line, output, users) in [
        (QUANTIZE, "a.hexq", &b"My notes"[..]),
        ("encode codec.hexq tone.flac -o a.npy", "a.npy", &numpys),
        (
            "decode codec.hexq a.npy -o a.wav",
            "a.wav",
            b"RIFF and then a recording",
        ),
    ] {
        fs::write(workspace.path(output), users).unwrap();
        workspace.refuses(line, &[output, "hexquant did not make it", "--force"]);
        assert_eq!(fs::read(workspace.path(output)).unwrap(), users);
        workspace.succeeds(&format!("{line} --force"));
        workspace.succeeds(line);
    }
    workspace.succeeds("encode codec.hexq a.wav -o a.npy");
}

#[test]
fn an_output_may_be_a_link_or_the_current_folder() {
    let workspace = Workspace::quantized();
    for folder in ["here", "there"] {
        fs::create_dir(workspace.path(folder)).unwrap();
    }
    let mut inside = workspace.command("export ../a.hexq --to hf -o .");
    assert!(
        inside
            .current_dir(workspace.path("here"))
            .output()
            .unwrap()
            .status
            .success()
    );
    std::os::unix::fs::symlink("there", workspace.path("link")).unwrap();
    workspace.succeeds("export a.hexq --to hf -o link");
    let exported = names_in(&workspace.path("here"));
    assert!(
        exported.contains(&"config.json".into())
            && !exported.iter().any(|name| name.contains("partial"))
    );
    assert_eq!(names_in(&workspace.path("there")), exported);

    std::os::unix::fs::symlink("a.hexq", workspace.path("latest.hexq")).unwrap();
    workspace.succeeds(&format!(
        "{} --seed 7",
        QUANTIZE.replace("a.hexq", "latest.hexq")
    ));
    assert_eq!(
        workspace.json("inspect a.hexq --json")["provenance"]["seed"],
        7
    );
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
    assert_eq!(names_in(&temporary), [""; 0]);
}

#[test]
fn closed_streams_change_no_exit_status() {
    let workspace = Workspace::new();
    let closed = || std::io::pipe().unwrap().1;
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
