use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use hexquant_qnn::{Platform, install};
use serde_json::Value;
use tempfile::TempDir;

/// A folder that holds a tiny `model` and `text.jsonl`.
pub struct Workspace(TempDir);

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../core/tests/fixtures")
        .join(name)
}

/// Where the emulator's libraries are, once they are installed.
pub fn libraries() -> PathBuf {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER
        .get_or_init(|| install(Platform::LinuxX64, None).unwrap())
        .clone()
}

impl Workspace {
    pub fn new() -> Self {
        let workspace = Self(tempfile::tempdir().unwrap());
        let model = workspace.path("model");
        fs::create_dir(&model).unwrap();
        for file in fixture("tied").read_dir().unwrap() {
            let file = file.unwrap();
            fs::copy(file.path(), model.join(file.file_name())).unwrap();
        }
        let text = Path::new(env!("CARGO_MANIFEST_DIR")).join("../core/data/held-out.jsonl");
        fs::copy(text, workspace.path("text.jsonl")).unwrap();
        workspace
    }

    /// A workspace that also holds the tiny model, quantized as `a.hexq`.
    pub fn quantized() -> Self {
        let workspace = Self::new();
        workspace.succeeds(crate::QUANTIZE);
        workspace
    }

    /// Adds a tiny codec as `codec.hexq`, and `tone.flac`.
    pub fn with_codec(self) -> Self {
        fs::copy(fixture("tone.flac"), self.path("tone.flac")).unwrap();
        let mut command = self.command("quantize -o codec.hexq --windows 4 --device cpu");
        let output = command.arg(fixture("mimi")).output().unwrap();
        assert!(output.status.success());
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn edit(&self, name: &str, edit: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = fs::read(self.path(name)).unwrap();
        edit(&mut bytes);
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_hexquant"));
        command.args(line.split(' ')).current_dir(self.0.path());
        command.env("HEXQUANT_LIBRARIES", libraries());
        command.env("HEXQUANT_CACHE", self.path("model/cache"));
        // No test may reach the real Hub, or read a saved token.
        command.env("HF_ENDPOINT", "unset:");
        command.env("HF_HOME", self.0.path());
        for name in [
            "HF_TOKEN",
            "HUGGING_FACE_HUB_TOKEN",
            "HF_TOKEN_PATH",
            "HF_HUB_CACHE",
            "HF_HUB_OFFLINE",
        ] {
            command.env_remove(name);
        }
        command
    }

    #[track_caller]
    pub fn succeeds(&self, line: &str) -> String {
        let output = self.command(line).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{line}: {message}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.succeeds(line)).unwrap()
    }

    /// The command must fail with a message, and leave no file behind.
    #[track_caller]
    pub fn fails(&self, command: &mut Command, phrases: &[&str]) {
        let count_files = || self.0.path().read_dir().unwrap().count();
        let before = count_files();
        let output = command.output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{message}");
        for phrase in phrases {
            assert!(message.contains(phrase), "{message:?} lacks {phrase:?}");
        }
        assert_eq!(count_files(), before, "it left a file behind");
    }

    #[track_caller]
    pub fn refuses(&self, line: &str, phrases: &[&str]) {
        self.fails(&mut self.command(line), phrases);
    }
}
