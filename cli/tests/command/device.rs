//! From a file to a device: compiling, the cache, bundles, and each way that an install can be broken.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use hexquant_qnn::doctor::{Surroundings, explain};
use hexquant_qnn::files::names_in;
use hexquant_qnn::{Libraries, Platform};

use crate::QUANTIZE;
use crate::workspace::Workspace;

const ASK: &str = "--raw --prompt The --max-tokens 6";
const VERSION: &str = "2.53.0";

fn replace(workspace: &Workspace, name: &str, old: &str, new: &str) {
    workspace.edit(name, |bytes| {
        *bytes = String::from_utf8_lossy(bytes)
            .replace(old, new)
            .into_bytes()
    });
}

#[test]
fn a_compiled_folder_answers_and_refuses_what_it_was_not_made_for() {
    let workspace = Workspace::quantized();
    let expected = workspace.succeeds(&format!("run a.hexq {ASK} --device cpu"));
    workspace
        .succeeds("compile a.hexq --soc SM8550,8Elite --emulator --context 64 --shards 2 -o out");
    assert_eq!(
        workspace.succeeds(&format!("run out {ASK} --soc SM8750")),
        expected
    );
    assert_eq!(
        workspace.json("verify a.hexq out --json")["comparisons"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
    assert_eq!(
        workspace.json("verify a.hexq --json")["comparisons"]
            .as_array()
            .unwrap()
            .len(),
        3
    );

    workspace.refuses(
        &format!("run out {ASK} --soc SM8650"),
        &["compiled for [SM8550, SM8750], not for SM8650"],
    );
    workspace.refuses(
        &format!("run out {ASK} --device cpu"),
        &["give the .hexq file"],
    );
    workspace.refuses(
        &format!("run out --prompt {}", "far-too-long,".repeat(30)),
        &["the context holds 64"],
    );
    fs::rename(workspace.path("out/SM8750"), workspace.path("out/SM8850")).unwrap();
    workspace.refuses(
        &format!("run out {ASK} --soc SM8850"),
        &["compiled for SM8750, not for SM8850"],
    );
    let binary = names_in(&workspace.path("out/SM8550"))
        .into_iter()
        .find(|name| name.starts_with("shard2") && name.ends_with(".bin"));
    workspace.edit(&format!("out/SM8550/{}", binary.unwrap()), |bytes| {
        bytes[9000] ^= 1
    });
    for line in ["verify a.hexq out", "verify out", "run out --prompt Hello"] {
        workspace.refuses(line, &["shard 2 of 2 is damaged"]);
    }
    replace(&workspace, "out/SM8550/manifest.json", VERSION, "2.100.0");
    workspace.refuses(
        &format!("run out {ASK}"),
        &["compiled with QNN 2.100.0, but this is QNN 2.53.0"],
    );

    workspace.succeeds("compile a.hexq --soc SM8650 -o shared");
    workspace.refuses(
        &format!("run shared {ASK}"),
        &["only a device can load", "--emulator"],
    );
    workspace.refuses(
        "compile a.hexq --soc SM8650 --shards 4 -o more",
        &["1 to 3 shards"],
    );
}

/// Binaries that are whole, but compute another model, stand in for a device that computes wrongly.
#[test]
fn a_device_that_computes_wrongly_gets_an_error_and_verify_says_where() {
    let workspace = Workspace::quantized();
    workspace.succeeds("compile a.hexq --soc SM8650 --emulator --context 64 --shards 3 -o out");
    workspace.edit("model/model.safetensors", |bytes| {
        let len = u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
        let header: serde_json::Value = serde_json::from_slice(&bytes[8..8 + len]).unwrap();
        for name in ["mlp.down_proj", "self_attn.o_proj"] {
            let [start, end] = [0, 1].map(|side| {
                header[format!("model.layers.1.{name}.weight")]["data_offsets"][side]
                    .as_u64()
                    .unwrap() as usize
            });
            bytes[8 + len..][start..end]
                .iter_mut()
                .skip(1)
                .step_by(2)
                .for_each(|high| *high ^= 0x80);
        }
    });
    workspace.succeeds(&(QUANTIZE.replace("a.hexq", "b.hexq") + " --no-report"));
    workspace.succeeds("compile b.hexq --soc SM8650 --emulator --context 64 --shards 3 -o other");
    for name in names_in(&workspace.path("other/SM8650"))
        .iter()
        .filter(|name| name.starts_with("shard2"))
    {
        fs::copy(
            workspace.path("other/SM8650").join(name),
            workspace.path("out/SM8650").join(name),
        )
        .unwrap();
    }
    let read = |folder: &str| {
        fs::read_to_string(workspace.path(folder).join("SM8650/manifest.json")).unwrap()
    };
    let [mut own, other]: [serde_json::Value; 2] =
        ["out", "other"].map(|folder| serde_json::from_str(&read(folder)).unwrap());
    own["shards"][1]["files"] = other["shards"][1]["files"].clone();
    // The release of QNN is an older one too, whose binaries must load.
    own["qnn_version"] = "2.9.0".into();
    own["checksum"] = "".into();
    own["checksum"] = hexquant_core::artifact::checksum(own.to_string().as_bytes()).into();
    fs::write(workspace.path("out/SM8650/manifest.json"), own.to_string()).unwrap();
    workspace.refuses(
        "run out --prompt Hello",
        &["computes this model wrongly", "hexquant verify"],
    );
    let verdict = workspace.command("verify out --json").output().unwrap();
    assert!(
        !verdict.status.success()
            && String::from_utf8_lossy(&verdict.stdout).contains(r#""ok":false"#)
    );
    workspace.refuses(
        "verify a.hexq out",
        &["the first to diverge", "shard 2 (model.layers.1."],
    );
}

#[test]
fn the_cache_is_used_again_and_rebuilt_when_it_is_broken() {
    let (workspace, line) = (
        Workspace::quantized(),
        format!("run a.hexq {ASK} --device htp"),
    );
    let expected = workspace.succeeds(&line);
    let folder = format!(
        "model/cache/compiled/{}",
        names_in(&workspace.path("model/cache/compiled"))[0]
    );
    let binary = format!(
        "{folder}/{}",
        names_in(&workspace.path(&folder))
            .iter()
            .find(|name| name.ends_with(".bin"))
            .unwrap()
    );
    let made = || {
        workspace
            .path(&binary)
            .metadata()
            .unwrap()
            .modified()
            .unwrap()
    };
    let first = made();
    assert_eq!(
        (workspace.succeeds(&line), made()),
        (expected.clone(), first)
    );
    workspace.edit(&binary, |bytes| bytes.truncate(100));
    assert_eq!(workspace.succeeds(&line), expected);
    fs::remove_file(workspace.path(&folder).join("manifest.json")).unwrap();
    assert_eq!(workspace.succeeds(&line), expected);
}

/// Flips one bit, as a failing disk does: the file's size and date stay as they were.
fn rot(workspace: &Workspace, name: &str, place: fn(usize) -> usize) {
    let modified = workspace.path(name).metadata().unwrap().modified().unwrap();
    workspace.edit(name, |bytes| {
        let place = place(bytes.len());
        bytes[place] ^= 1;
    });
    fs::File::options()
        .write(true)
        .open(workspace.path(name))
        .unwrap()
        .set_modified(modified)
        .unwrap();
}

#[test]
fn damage_is_noticed_after_a_first_good_run() {
    let workspace = Workspace::quantized();
    workspace.succeeds("compile a.hexq --soc SM8650 --emulator --context 64 -o out");
    let binary = names_in(&workspace.path("out/SM8650"))
        .into_iter()
        .find(|name| name.ends_with(".bin"))
        .unwrap();
    for (model, file) in [
        ("a.hexq", "a.hexq"),
        ("out", "out/host.bin"),
        ("out", &format!("out/SM8650/{binary}")),
    ] {
        let line = format!("run {model} {ASK} --device htp --context 64");
        workspace.succeeds(&line);
        rot(&workspace, file, |len| len / 4);
        workspace.refuses(&line, &["damaged"]);
        rot(&workspace, file, |len| len / 4);
    }
}

#[test]
fn the_cache_is_bounded_and_a_longer_reply_needs_no_new_binaries() {
    let workspace = Workspace::quantized();
    let cache = workspace.path("model/cache/compiled");
    for age in 1..=10 {
        fs::create_dir_all(cache.join(format!("old{age}"))).unwrap();
        let used = SystemTime::now() - Duration::from_secs(age * 3600);
        fs::File::create(cache.join(format!("old{age}.lock")))
            .unwrap()
            .set_modified(used)
            .unwrap();
    }
    let [short, long] = [2, 200].map(|tokens| {
        workspace.succeeds(&format!(
            "run a.hexq --raw --prompt The --max-tokens {tokens} --device htp"
        ));
        names_in(&cache)
    });
    assert_eq!(short, long);
    assert!(
        short.len() == 2 * 8 && cache.join("old7").exists() && !cache.join("old8").exists(),
        "{short:?}"
    );
}

fn fed(command: &mut Command, input: &str) -> [String; 2] {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(input.as_bytes())
        .unwrap();
    let output = child.wait_with_output().unwrap();
    let texts = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{texts:?}");
    texts
}

#[test]
fn chat_keeps_its_turns_until_the_context_fills() {
    let workspace = Workspace::quantized();
    let line = "chat a.hexq --device htp --context 128 --max-tokens 8 --temperature 0.8 --top-k 20 --top-p 0.9";
    let [text, figures] = fed(
        &mut workspace.command(line),
        &("Tell me about rivers.\r\n\n".repeat(5) + "/reset\nHello\n/quit\nUnread\n"),
    );
    assert_eq!(figures.matches("the first after").count(), 6, "{figures}");
    assert!(
        figures.contains("oldest exchanges were forgotten") && text.len() > 40,
        "{figures}"
    );
}

/// Files that pass for one release of QNN's, for SM8650 alone.
fn stage(folder: &Path, version: &str) {
    fs::create_dir_all(folder).unwrap();
    for name in [
        "onnxruntime",
        "onnxruntime_providers_qnn",
        "QnnHtp",
        "QnnSystem",
        "QnnHtpPrepare",
        "QnnHtpV75Stub",
        "QnnHtpV75Skel",
    ] {
        fs::write(
            folder.join(format!("lib{name}.so")),
            format!("AISW_VERSION: {version}\0"),
        )
        .unwrap();
    }
}

#[test]
fn doctor_names_each_known_cause() {
    let workspace = Workspace::new();
    let lib = workspace.path("lib");
    let diagnosis = |arguments: &str, environment: &[(&str, &str)]| {
        let mut command = workspace
            .command(format!("doctor --target android --libraries lib {arguments}").trim());
        let output = command.envs(environment.iter().copied()).output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert_eq!(output.status.success(), !text.contains("FAIL"));
        Vec::from_iter(text.lines().filter(|line| line.starts_with("FAIL"))).join("\n")
    };
    let finds = |arguments, environment: &[(&str, &str)], phrases: &[&str]| {
        let found = diagnosis(arguments, environment);
        assert!(
            phrases.iter().all(|phrase| found.contains(phrase)) && found.lines().count() == 1,
            "{found}"
        );
    };
    finds(
        "--soc SM8650",
        &[],
        &["not installed", "hexquant setup --target android"],
    );
    stage(&lib, VERSION);
    assert_eq!(
        diagnosis(
            "--soc SM8650",
            &[("ADSP_LIBRARY_PATH", &format!("/dsp;{}", lib.display()))]
        ),
        ""
    );
    finds("", &[], &["no Snapdragon", "--soc"]);
    finds(
        "--soc SM8750",
        &[],
        &["libQnnHtpV79Stub.so is missing", "serves [SM8650, QCS8275]"],
    );
    finds(
        "--soc SM8650",
        &[("ADSP_LIBRARY_PATH", "/dsp")],
        &["lacks the skel's folder"],
    );
    finds(
        "--soc SM8650",
        &[("ADSP_LIBRARY_PATH", &format!("{}:/dsp", lib.display()))],
        &["needs ';'", "lib;/dsp"],
    );
    let overruled = [
        ("ADSP_LIBRARY_PATH", lib.to_str().unwrap()),
        ("DSP_LIBRARY_PATH", "/dsp"),
    ];
    finds(
        "--soc SM8650",
        &overruled,
        &[": DSP_LIBRARY_PATH lacks the skel's folder"],
    );

    fs::create_dir_all(workspace.path("app/src/main")).unwrap();
    let declaration = r#"<uses-native-library android:name="libcdsprpc.so" />"#;
    fs::write(
        workspace.path("app/src/main/AndroidManifest.xml"),
        format!("<!-- {declaration} -->"),
    )
    .unwrap();
    fs::write(
        workspace.path("app/build.gradle.kts"),
        "packaging { jniLibs { useLegacyPackaging = true } }",
    )
    .unwrap();
    finds("--soc SM8650 --app app", &[], &["<uses-native-library"]);
    fs::write(
        workspace.path("app/src/main/AndroidManifest.xml"),
        declaration,
    )
    .unwrap();
    replace(&workspace, "app/build.gradle.kts", "true", "false");
    finds(
        "--soc SM8650 --app app",
        &[],
        &["inside the APK", "useLegacyPackaging = true"],
    );
    replace(&workspace, "app/build.gradle.kts", "false", "true");
    stage(&workspace.path("app/src/main/jniLibs/arm64-v8a"), VERSION);
    finds(
        "--soc SM8650 --app app",
        &[],
        &["Google Play", "as an asset"],
    );

    let libraries = Libraries {
        platform: Platform::LinuxArm64,
        folder: lib.clone(),
    };
    let sound = Surroundings {
        skel_path: None,
        loaded_early: false,
        ..Surroundings::here(libraries, "SM8650".parse().ok())
    };
    assert!(
        explain("Failed to create context, Error code: 1002.", &sound).contains("more --shards")
    );
    assert!(explain("Failed to load skel, error: 4000", &sound).contains("FastRPC"));
    assert!(
        explain(
            "error 14001",
            &Surroundings {
                loaded_early: true,
                ..sound
            }
        )
        .contains("QNN was loaded before ADSP_LIBRARY_PATH")
    );
    replace(&workspace, "lib/libQnnHtpV75Skel.so", VERSION, "2.40.0");
    finds(
        "--soc SM8650",
        &[],
        &["libQnnHtpV75Skel.so is from QNN 2.40.0", VERSION],
    );
    fs::remove_file(lib.join("libQnnHtpV75Skel.so")).unwrap();
    finds("--soc SM8650", &[], &["libQnnHtpV75Skel.so is missing"]);
    let assets = workspace.path("app/src/main/jniLibs/arm64-v8a");
    assert_eq!(
        diagnosis(
            "--soc SM8650",
            &[("ADSP_LIBRARY_PATH", assets.to_str().unwrap())]
        ),
        ""
    );
}

#[test]
fn doctor_names_each_thing_that_a_board_or_a_laptop_lacks() {
    let workspace = Workspace::new();
    stage(&workspace.path("lib"), VERSION);
    let put = |name: &str, contents: &str| {
        let path = workspace.path("root").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    };
    let diagnosis = |target: &str| {
        let mut command = workspace.command(&format!(
            "doctor --target {target} --libraries lib --soc SM8650 --root root"
        ));
        String::from_utf8(
            command
                .env_remove("LD_LIBRARY_PATH")
                .output()
                .unwrap()
                .stdout,
        )
        .unwrap()
    };
    for (complaint, file, contents) in [
        ("libc.so.6 is missing", "lib/libc.so.6", "GLIBC_2.31"),
        ("lacks GLIBC_2.34", "lib/libc.so.6", "GLIBC_2.34"),
        (
            "libstdc++.so.6 is missing",
            "usr/lib/libstdc++.so.6",
            "GLIBCXX_3.4.28",
        ),
        (
            "lacks GLIBCXX_3.4.29",
            "usr/lib/libstdc++.so.6",
            "GLIBCXX_3.4.29",
        ),
        ("libatomic1", "usr/lib/aarch64-linux-gnu/libatomic.so.1", ""),
        ("Install Qualcomm's FastRPC", "usr/lib/libcdsprpc.so.1", ""),
        (
            "ln -s root/usr/lib/libcdsprpc.so.1",
            "usr/lib/libcdsprpc.so",
            "",
        ),
        ("no /dev/fastrpc-cdsp", "dev/fastrpc-cdsp-secure", ""),
        ("own libc++.so.1", "usr/lib/dsp/cdsp/libc++.so.1", ""),
        ("own libc++abi.so.1", "usr/lib/dsp/cdsp/libc++abi.so.1", ""),
    ] {
        assert!(diagnosis("linux-arm64").contains(complaint), "{complaint}");
        put(file, contents);
    }
    assert!(!diagnosis("linux-arm64").contains("FAIL"));
    assert!(diagnosis("windows-arm64").contains("Visual C++ Redistributable"));
    for name in ["vcruntime140", "msvcp140", "msvcp140_1"] {
        put(&format!("Windows/System32/{name}.dll"), "");
    }
    assert!(diagnosis("windows-arm64").contains("ok    The Visual C++ runtime"));
}

fn script(path: &Path, text: &str) {
    fs::write(path, format!("#!/bin/sh\n{text}\n")).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

#[test]
fn a_bundle_has_libraries_that_can_load_it_and_starts_itself() {
    let workspace = Workspace::quantized();
    let bundle = "bundle a.hexq --target android --soc SM8650";
    workspace.refuses(
        &format!("{bundle} -o phone"),
        &["hexquant setup --target android"],
    );
    workspace.refuses("setup --target android", &["qnn-runtime:2.53.0", "--from"]);
    let install = |version| {
        stage(&workspace.path("aar/jni/arm64-v8a"), version);
        let zip = Command::new("python3")
            .args(["-m", "zipfile", "-c", "qnn.aar", "jni"])
            .current_dir(workspace.path("aar"))
            .status();
        assert!(zip.unwrap().success());
        workspace.succeeds("setup --target android --from aar");
    };
    install("2.40.0");
    workspace.refuses(
        &format!("{bundle} -o phone"),
        &["compiles with QNN 2.53.0", "libraries are 2.40.0"],
    );
    assert!(
        workspace
            .succeeds(&format!("{bundle} --no-compile -o later"))
            .contains("sh run.sh")
    );
    assert!(
        ["model.hexq", "lib/libQnnHtpPrepare.so"]
            .iter()
            .all(|name| workspace.path("later").join(name).is_file())
    );

    fs::copy(
        workspace.path("aar/qnn.aar"),
        workspace.path("model/onnxruntime-android-qnn-2.4.0.aar"),
    )
    .unwrap();
    workspace.refuses(
        "setup --target android --from model",
        &["finds no NPU inside an app"],
    );

    install("2.54.0");
    workspace.refuses(
        &format!("{bundle} --runner a.hexq -o phone"),
        &["not a program for android", "cargo ndk"],
    );
    fs::write(
        workspace.path("runner"),
        [&b"\x7fELF"[..], &[0; 14], &[183, 0]].concat(),
    )
    .unwrap();
    script(&workspace.path("aar/adb"), r#"echo "adb $*""#);
    let mut pushing = workspace.command(&format!("{bundle} --runner runner --adb -o phone"));
    let pushed = fed(pushing.env("PATH", workspace.path("aar")), "").concat();
    assert!(
        pushed.contains(
            "adb push . /data/local/tmp/hexquant\nadb shell -T sh /data/local/tmp/hexquant/run.sh"
        ),
        "{pushed}"
    );
    let phone = workspace.path("phone");
    assert_eq!(
        names_in(&phone),
        ["MODEL-LICENSE.txt", "hexquant", "lib", "model", "run.sh"]
    );
    assert!(
        names_in(&phone.join("lib")).len() == 6
            && phone.join("model/SM8650/manifest.json").is_file()
    );
    script(&phone.join("hexquant"), r#"echo "$LD_LIBRARY_PATH $*""#);
    let mut launch = Command::new("sh");
    launch
        .args(["phone/run.sh", "run", "--prompt", "a & b"])
        .current_dir(workspace.path(""));
    let [started, _] = fed(
        launch
            .env("CDPATH", workspace.path(""))
            .env_remove("LD_LIBRARY_PATH"),
        "",
    );
    assert_eq!(
        started,
        format!("{}/lib run --prompt a & b\n", phone.display())
    );
}
