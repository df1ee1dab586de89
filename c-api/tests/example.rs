//! Builds `example.c` against the header and the library, and runs it on the emulator.

#[path = "../../core/tests/core/support.rs"]
#[expect(dead_code, reason = "shared with the core's tests")]
mod support;

use std::process::Command;

use hexquant_qnn::{Platform, install};
use support::*;

#[test]
fn a_c_program_streams_a_reply_and_a_frame() {
    let (folder, libraries) = (
        tempfile::tempdir().unwrap(),
        install(Platform::LinuxX64, None).unwrap(),
    );
    for (name, model) in [("chat.hexq", "tied"), ("codec.hexq", "mimi")] {
        std::fs::write(
            folder.path().join(name),
            quantized_bytes(cpu(), &tiny(model), &quick("16a4w-block")).unwrap(),
        )
        .unwrap();
    }
    // Cargo puts the library beside this test.
    let (built, source) = (
        std::env::current_exe().unwrap().with_file_name(""),
        env!("CARGO_MANIFEST_DIR"),
    );
    let mut compiler = Command::new("cc");
    compiler.args([
        "-Wall",
        "-Wextra",
        "-Werror",
        &format!("{source}/example.c"),
        &format!("-I{source}/include"),
        "-L",
    ]);
    assert!(
        compiler
            .arg(&built)
            .args(["-lhexquant_c", "-o", "example"])
            .current_dir(&folder)
            .status()
            .unwrap()
            .success()
    );

    let run = |model: &str, libraries: &std::path::Path| {
        let mut example = Command::new(folder.path().join("example"));
        example
            .args([model, "codec.hexq", "Tell me about rivers."])
            .current_dir(&folder)
            .env("LD_LIBRARY_PATH", &built);
        let output = example
            .env("QNN_LIBRARIES", libraries)
            .env("APP_CACHE", "cache")
            .output()
            .unwrap();
        (
            output.status.code(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    };
    let (status, said) = run("chat.hexq", &libraries);
    let reply = said
        .split_once("cancelled: 1\nreply: ")
        .and_then(|(_, rest)| rest.split_once("\nframe: 48 samples, 8 codes\n"));
    assert!(
        status == Some(0)
            && reply.is_some_and(|(text, rest)| text.len() > 12 && rest.contains("code 65535")),
        "{said}"
    );
    assert!(folder.path().join("cache/compiled").is_dir());
    assert!(
        matches!(run("nowhere.hexq", &libraries), (Some(1), said) if said.contains("error 1: nowhere.hexq"))
    );
    assert!(
        matches!(run("chat.hexq", folder.path()), (Some(1), said) if said.contains("FAIL  The QNN runtime is installed"))
    );
}
