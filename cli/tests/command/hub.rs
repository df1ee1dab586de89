//! Hugging Face ids, against two local servers that play the Hub and its storage.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};

use crate::workspace::Workspace;
use crate::{EVAL, QUANTIZE};

const TOKEN: &str = "hf_notarealtoken";

/// Each request's head, in lower case.
type Log = Arc<Mutex<Vec<String>>>;

/// `reply` gets a request's path, its head and its number, and gives the status, headers and body.
fn serve(
    reply: impl Fn(&str, &str, usize) -> (u16, String, Vec<u8>) + Send + 'static,
) -> (String, Log) {
    let (listener, log) = (TcpListener::bind("127.0.0.1:0").unwrap(), Log::default());
    let (address, seen) = (
        format!("http://{}", listener.local_addr().unwrap()),
        log.clone(),
    );
    std::thread::spawn(move || {
        for (number, mut stream) in listener.incoming().flatten().enumerate() {
            let lines = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty());
            let head = Vec::from_iter(lines).join("\n").to_lowercase();
            let (status, headers, body) = reply(head.split(' ').nth(1).unwrap(), &head, number);
            seen.lock().unwrap().push(head);
            let head = format!("HTTP/1.1 {status} \r\nconnection: close\r\n{headers}\r\n");
            _ = stream.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    (address, log)
}

/// A gated Hub that redirects to storage, which fails now and then. Returns its address, and both logs.
fn gated_hub(workspace: &Workspace) -> (String, Log, Log) {
    let folder = workspace.path("model");
    let (storage, storage_log) = serve(move |path, head, number| {
        let Ok(file) = fs::read(folder.join(&path[1..])) else {
            return (404, String::new(), Vec::new());
        };
        let (first, last) = head
            .lines()
            .find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'))
            .unwrap();
        let (first, last) = (
            first.parse().unwrap(),
            last.parse::<usize>().unwrap().min(file.len() - 1),
        );
        let headers = format!(
            "etag: \"1\"\r\ncontent-range: bytes {first}-{last}/{}\r\n",
            file.len()
        );
        match number % 7 {
            1 => (503, String::new(), Vec::new()),
            4 => (206, headers, file[first..last].into()),
            _ => (206, headers, file[first..=last].into()),
        }
    });
    let (hub, hub_log) =
        serve(
            move |path, head, _| match path.strip_prefix("/owner/tiny/resolve/main/") {
                Some(file) if head.contains(&format!("authorization: bearer {TOKEN}")) => {
                    (302, format!("location: {storage}/{file}\r\n"), Vec::new())
                }
                _ => (
                    if head.contains("authorization") {
                        403
                    } else {
                        401
                    },
                    String::new(),
                    Vec::new(),
                ),
            },
        );
    (hub, hub_log, storage_log)
}

fn on_hub(workspace: &Workspace, hub: &str, line: &str) -> Command {
    let mut command = workspace.command(&line.replace(" model ", " owner/tiny "));
    command.env("HF_ENDPOINT", hub).env("NO_PROXY", "*");
    command
}

#[test]
fn an_id_gives_the_same_bytes_as_its_folder_and_the_token_goes_nowhere_else() {
    let workspace = Workspace::new();
    let (hub, hub_log, storage_log) = gated_hub(&workspace);
    let output = on_hub(&workspace, &hub, QUANTIZE)
        .env("HF_TOKEN", TOKEN)
        .output()
        .unwrap();
    let (printed, artifact) = (
        [output.stdout, output.stderr].concat(),
        fs::read(workspace.path("a.hexq")),
    );
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&printed)
    );
    assert!(
        on_hub(&workspace, &hub, EVAL)
            .args(["--token", TOKEN])
            .output()
            .unwrap()
            .status
            .success()
    );

    workspace.succeeds(QUANTIZE);
    assert!(artifact.unwrap() == fs::read(workspace.path("a.hexq")).unwrap());
    assert!(!String::from_utf8_lossy(&printed).contains(TOKEN));
    assert!(
        hub_log
            .lock()
            .unwrap()
            .iter()
            .all(|head| head.contains(TOKEN))
    );
    assert!(
        storage_log
            .lock()
            .unwrap()
            .iter()
            .all(|head| !head.contains(TOKEN))
    );
}

#[test]
fn an_address_is_an_id_and_a_server_that_stalls_is_asked_again() {
    let workspace = Workspace::new();
    let (hub, ..) = gated_hub(&workspace);
    // It takes one connection and says nothing on it, and then sends each request on.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let stalling = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let _stalled = listener.accept().unwrap();
        for mut client in listener.incoming().flatten() {
            let mut server = TcpStream::connect(hub.strip_prefix("http://").unwrap()).unwrap();
            let head = BufReader::new(&client)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty());
            write!(server, "{}\r\n\r\n", Vec::from_iter(head).join("\r\n")).unwrap();
            _ = std::io::copy(&mut server, &mut client);
        }
    });
    fs::write(workspace.path("saved"), TOKEN).unwrap();
    let mut command = on_hub(
        &workspace,
        &stalling,
        "plan https://huggingface.co/owner/tiny/tree/main",
    );
    let output = command
        .env("HF_TOKEN_PATH", "saved")
        .env("HF_HUB_DOWNLOAD_TIMEOUT", "3")
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

#[test]
fn a_refusal_says_how_to_get_access() {
    let workspace = Workspace::new();
    let (hub, ..) = gated_hub(&workspace);
    workspace.fails(
        &mut on_hub(&workspace, &hub, QUANTIZE),
        &["owner/tiny", "401", "Request access", "give a read token"],
    );
    workspace.fails(
        on_hub(&workspace, &hub, QUANTIZE).args(["--token", "hf_other"]),
        &["403", "check that the token"],
    );
}
