//! Two rules about the source itself: modules import only those below them, and shared code never asks for its task.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use regex_lite::Regex;

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Every Rust file under a folder, at any depth.
fn rust_files(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in folder.read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(rust_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files
}

/// A file's code on one line. Comments are left out, since a link in one is not an import.
fn code_of(path: &Path) -> String {
    let text = std::fs::read_to_string(path).unwrap();
    let lines = text.lines().map(str::trim);
    Vec::from_iter(lines.filter(|line| !line.starts_with("//"))).join(" ")
}

/// The core's modules, in the order in which `lib.rs` declares them.
fn declared_modules(sources: &Path) -> Vec<String> {
    let code = code_of(&sources.join("lib.rs"));
    let declaration = Regex::new(r"\bmod (\w+);").unwrap();
    let declarations = declaration.captures_iter(&code);
    declarations.map(|found| found[1].to_owned()).collect()
}

/// The first name of each path that `code` starts with. That is `a` for `a::b`, and `a` and `c` for `{a::b, c}`.
fn first_names(code: &str) -> Vec<&str> {
    fn leading_name(code: &str) -> &str {
        let mut words = code.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
        words.next().unwrap()
    }
    if !code.starts_with('{') {
        return vec![leading_name(code)];
    }
    let mut names = Vec::new();
    let mut depth = 0;
    for (place, letter) in code.char_indices() {
        match letter {
            '{' => depth += 1,
            '}' => depth -= 1,
            _ => {}
        }
        if depth == 0 {
            break;
        }
        if depth == 1 && matches!(letter, '{' | ',') {
            names.push(leading_name(code[place + 1..].trim_start()));
        }
    }
    names
}

/// The names that `code` takes from the root of the crate, which is `depth` modules above it.
fn imports_from_root(code: &str, depth: usize) -> BTreeSet<&str> {
    let root = Regex::new(&format!(r"\bcrate::|\b(super::){{{depth}}}")).unwrap();
    let paths = root.find_iter(code).map(|found| &code[found.end()..]);
    paths.flat_map(first_names).collect()
}

#[test]
fn imports_are_found_however_they_are_written() {
    let code = "use crate::{a::{x, y}, b}; use super::near; crate::c::run(super::super::d::X);";
    assert_eq!(
        Vec::from_iter(imports_from_root(code, 2)),
        ["a", "b", "c", "d"]
    );
}

#[test]
fn each_module_imports_only_those_declared_before_it() {
    let sources = repository().join("core/src");
    let modules = declared_modules(&sources);
    let place_of = |name: &str| modules.iter().position(|module| module == name);
    let mut faults = Vec::new();
    let mut sound_imports = 0;
    for path in rust_files(&sources) {
        let relative = path.strip_prefix(&sources).unwrap().with_extension("");
        let mut module_path = Vec::from_iter(relative.iter().map(|part| part.to_str().unwrap()));
        module_path.retain(|&part| part != "mod");
        if module_path == ["lib"] {
            continue;
        }
        let own_place = place_of(module_path[0]).expect("lib.rs declares every module");
        for name in imports_from_root(&code_of(&path), module_path.len()) {
            match place_of(name) {
                Some(place) if place > own_place => {
                    faults.push(format!("{} imports {name}", relative.display()));
                }
                Some(_) => sound_imports += 1,
                // The root's other names are those of errors, which every module may use.
                None => {}
            }
        }
    }
    assert!(faults.is_empty(), "these import from above: {faults:#?}");
    assert!(sound_imports > 100, "the search for imports is broken");
}

/// Matches each way to branch on a model's task. To demand one, as `config.codec()?` does, is not a branch.
fn question_about_the_task() -> Regex {
    let demand = r"\.(codec|language)\(\)";
    let ways = [
        r"\bis_(codec|language)\b".to_owned(),
        r"\bModelConfig::(Decoder|Mimi|\*|\{)".to_owned(),
        format!(r"{demand} ?\.(is_ok|is_err|ok|map_or)"),
        // This is the subject of an `if let`, a `let else` or a `match`.
        format!(r"{demand} (\{{|else|&&)"),
    ];
    Regex::new(&ways.join("|")).unwrap()
}

#[test]
fn questions_about_the_task_are_found_however_they_are_written() {
    let question = question_about_the_task();
    for code in [
        "if config.is_codec() {",
        "artifact .codec() .is_ok()",
        "config.language().is_err()",
        "if let Ok(mimi) = config.codec() {",
        "matches!(config, ModelConfig::Mimi(_))",
    ] {
        assert!(question.is_match(code), "{code}");
    }
    assert!(!question.is_match("let rate = config.codec()?.sampling_rate;"));
}

#[test]
fn no_shared_code_asks_which_task_it_has() {
    // The two readers of checkpoints build a configuration, and name their tensors to suit it.
    let allowed = [
        "core/src/tasks",
        "core/src/models",
        "core/src/checkpoint/hugging_face.rs",
        "core/src/checkpoint/kyutai.rs",
    ];
    let question = question_about_the_task();
    let mut faults = Vec::new();
    for package in ["core", "cli", "web", "native-qnn", "c-api"] {
        for path in rust_files(&repository().join(package).join("src")) {
            let relative = path.strip_prefix(repository()).unwrap();
            if allowed.iter().any(|allowed| relative.starts_with(allowed)) {
                continue;
            }
            for found in question.find_iter(&code_of(&path)) {
                faults.push(format!("{}: {}", relative.display(), found.as_str()));
            }
        }
    }
    assert!(faults.is_empty(), "these should call a Task: {faults:#?}");
}
