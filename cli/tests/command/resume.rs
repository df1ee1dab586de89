//! Real processes that are killed, or that meet each other.

use std::fs;
use std::process::{Child, Stdio};
use std::time::Duration;

use crate::workspace::Workspace;

const SLOW: &str = "quantize model -o a.hexq --recipe 16a4w-block --windows 150 --window-len 256 --device cpu --threads 1 --no-report";

/// Starts a run, and waits until it has finished two blocks.
fn under_way(workspace: &Workspace) -> Child {
    let mut child = workspace
        .command(SLOW)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    // The second block's entry replaces a small one, and is begun only once the first block's is whole.
    let journal = workspace.path("a.hexq.partial/progress-0");
    let has_second_entry = || fs::metadata(&journal).is_ok_and(|file| file.len() > 1_000_000);
    while !has_second_entry() {
        assert!(child.try_wait().unwrap().is_none(), "it ended too soon");
        std::thread::sleep(Duration::from_millis(1));
    }
    child
}

#[test]
fn a_killed_run_resumes_byte_for_byte() {
    let workspace = Workspace::new();
    let mut child = under_way(&workspace);
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(!workspace.path("a.hexq").exists());
    // A mistake in between costs nothing.
    workspace.refuses(&format!("{SLOW} --budget 1kB"), &["too small"]);

    let resumed = workspace.command(SLOW).output().unwrap();
    assert!(resumed.status.success());
    assert!(String::from_utf8_lossy(&resumed.stderr).contains("Resuming"));

    workspace.succeeds(&SLOW.replace("a.hexq", "b.hexq"));
    let interrupted = fs::read(workspace.path("a.hexq")).unwrap();
    let uninterrupted = fs::read(workspace.path("b.hexq")).unwrap();
    assert!(interrupted == uninterrupted, "the two files differ");
    assert!(!workspace.path("a.hexq.partial").exists());
}

#[test]
fn a_second_process_can_not_join_a_run() {
    let workspace = Workspace::new();
    fs::create_dir(workspace.path("a.hexq.partial")).unwrap();
    let lock = fs::File::create(workspace.path("a.hexq.partial/hexquant.lock")).unwrap();
    hexquant_qnn::files::lock(&lock).unwrap();
    workspace.refuses(SLOW, &["another hexquant is writing a.hexq"]);
}

#[test]
fn a_folder_of_the_users_is_never_taken_for_progress() {
    let workspace = Workspace::new();
    fs::rename(workspace.path("model"), workspace.path("a.hexq.partial")).unwrap();
    workspace.refuses("quantize a.hexq.partial -o a.hexq", &["is in the way"]);
}

#[test]
fn a_failed_save_keeps_the_finished_artifact() {
    let workspace = Workspace::new();
    let mut child = workspace
        .command(SLOW)
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    while !workspace.path("a.hexq.partial").exists() && child.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(1));
    }
    fs::create_dir_all(workspace.path("a.hexq/obstacle")).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(1));
    workspace.succeeds("inspect a.hexq.partial/draft");
}
