use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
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
        let (workspace, core) = (
            Self(tempfile::tempdir().unwrap()),
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../core"),
        );
        fs::create_dir(workspace.path("model")).unwrap();
        for file in core
            .join("tests/fixtures/tied")
            .read_dir()
            .unwrap()
            .map(Result::unwrap)
        {
            fs::copy(file.path(), workspace.path("model").join(file.file_name())).unwrap();
        }
        fs::copy(
            core.join("data/held-out.jsonl"),
            workspace.path("text.jsonl"),
        )
        .unwrap();
        workspace
    }

    /// With the tiny model quantized as `a.hexq`.
    pub fn quantized() -> Self {
        let workspace = Self::new();
        workspace.succeeds(crate::QUANTIZE);
        workspace
    }

    /// Adds a tiny codec as `codec.hexq`, and `tone.flac`.
    pub fn with_codec(self) -> Self {
        fs::copy(fixture("tone.flac"), self.path("tone.flac")).unwrap();
        let arguments = "quantize -o codec.hexq --windows 4 --device cpu";
        assert!(
            self.command(arguments)
                .arg(fixture("mimi"))
                .output()
                .unwrap()
                .status
                .success()
        );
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
        // No test may reach the real Hub, or read a saved token.
        command
            .env("HEXQUANT_LIBRARIES", libraries())
            .env("HEXQUANT_CACHE", self.path("model/cache"));
        command
            .env("HF_ENDPOINT", "unset:")
            .env("HF_HOME", self.0.path());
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
        let Output {
            status,
            stdout,
            stderr,
        } = self.command(line).output().unwrap();
        assert!(
            status.success(),
            "{line}: {}",
            String::from_utf8_lossy(&stderr)
        );
        String::from_utf8(stdout).unwrap()
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.succeeds(line)).unwrap()
    }

    /// The command must fail with a message, and leave no file behind.
    #[track_caller]
    pub fn fails(&self, command: &mut Command, phrases: &[&str]) {
        let before = self.0.path().read_dir().unwrap().count();
        let output = command.output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{message}");
        assert!(
            phrases.iter().all(|phrase| message.contains(phrase)),
            "{message:?} lacks one of {phrases:?}"
        );
        assert_eq!(
            self.0.path().read_dir().unwrap().count(),
            before,
            "it left a file behind"
        );
    }

    #[track_caller]
    pub fn refuses(&self, line: &str, phrases: &[&str]) {
        self.fails(&mut self.command(line), phrases);
    }
}
