//! Hugging Face ids, against two local servers that play the Hub and its storage.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Output};
use std::sync::{Arc, Mutex};

use crate::workspace::Workspace;
use crate::{EVAL, QUANTIZE, bytes_of};

const TOKEN: &str = "hf_notarealtoken";

struct Request {
    /// The request line and the headers, in lower case.
    head: String,
    /// How many requests the server had before this one.
    number: usize,
}

impl Request {
    fn path(&self) -> &str {
        self.head.split(' ').nth(1).unwrap()
    }

    /// The first and the last byte that are asked for.
    fn range(&self) -> (usize, usize) {
        let mut lines = self.head.lines();
        let range = lines.find_map(|line| line.strip_prefix("range: bytes="));
        let (first, last) = range.unwrap().split_once('-').unwrap();
        (first.parse().unwrap(), last.parse().unwrap())
    }
}

#[derive(Default)]
struct Response {
    status: u16,
    headers: String,
    body: Vec<u8>,
}

impl Response {
    fn empty(status: u16) -> Self {
        Self {
            status,
            ..Self::default()
        }
    }

    fn to_bytes(&self) -> Vec<u8> {
        let head = format!(
            "HTTP/1.1 {} \r\nconnection: close\r\n{}\r\n",
            self.status, self.headers
        );
        [head.as_bytes(), &self.body].concat()
    }
}

struct Server {
    address: String,
    /// The head of each request so far.
    log: Arc<Mutex<Vec<String>>>,
}

/// A listener on a free local port, and its address.
fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    (listener, address)
}

fn read_head(stream: &TcpStream) -> Vec<String> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    lines.take_while(|line| !line.is_empty()).collect()
}

fn serve(respond: impl Fn(&Request) -> Response + Send + 'static) -> Server {
    let (listener, address) = listen();
    let server = Server {
        address,
        log: Arc::default(),
    };
    let log = server.log.clone();
    std::thread::spawn(move || {
        for (number, mut stream) in listener.incoming().flatten().enumerate() {
            let head = read_head(&stream).join("\n").to_lowercase();
            let request = Request { head, number };
            let response = respond(&request);
            log.lock().unwrap().push(request.head);
            _ = stream.write_all(&response.to_bytes());
        }
    });
    server
}

/// Serves ranges of a folder's files. Of every seven requests, one fails and one is cut a byte short.
fn respond_as_storage(folder: &Path, request: &Request) -> Response {
    let Ok(file) = fs::read(folder.join(&request.path()[1..])) else {
        return Response::empty(404);
    };
    let (first, last) = request.range();
    let last = last.min(file.len() - 1);
    let body = match request.number % 7 {
        1 => return Response::empty(503),
        4 => &file[first..last],
        _ => &file[first..=last],
    };
    let len = file.len();
    Response {
        status: 206,
        headers: format!("etag: \"1\"\r\ncontent-range: bytes {first}-{last}/{len}\r\n"),
        body: body.into(),
    }
}

/// Redirects a request that has the right token to the storage, and refuses any other.
fn respond_as_hub(storage: &str, request: &Request) -> Response {
    let has_right_token = request
        .head
        .contains(&format!("authorization: bearer {TOKEN}"));
    match request.path().strip_prefix("/owner/tiny/resolve/main/") {
        Some(file) if has_right_token => Response {
            headers: format!("location: {storage}/{file}\r\n"),
            ..Response::empty(302)
        },
        _ if request.head.contains("authorization") => Response::empty(403),
        _ => Response::empty(401),
    }
}

/// Starts a gated Hub that has the workspace's model, and the storage that it redirects to.
fn gated_hub(workspace: &Workspace) -> (Server, Server) {
    let folder = workspace.path("model");
    let storage = serve(move |request| respond_as_storage(&folder, request));
    let storage_address = storage.address.clone();
    let hub = serve(move |request| respond_as_hub(&storage_address, request));
    (hub, storage)
}

/// Starts a proxy that says nothing on its first connection, and passes each later request to `hub`.
fn stalling_proxy(hub: Server) -> String {
    let (listener, address) = listen();
    std::thread::spawn(move || {
        let _stalled = listener.accept().unwrap();
        let host = hub.address.strip_prefix("http://").unwrap();
        for mut client in listener.incoming().flatten() {
            let mut server = TcpStream::connect(host).unwrap();
            let head = read_head(&client).join("\r\n");
            write!(server, "{head}\r\n\r\n").unwrap();
            _ = std::io::copy(&mut server, &mut client);
        }
    });
    address
}

/// Runs a command that must succeed, and returns its stdout followed by its stderr.
#[track_caller]
fn all_printed_by(command: &mut Command) -> String {
    let Output {
        status,
        stdout,
        stderr,
    } = command.output().unwrap();
    let printed = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
    assert!(status.success(), "{printed}");
    printed
}

fn on_hub(workspace: &Workspace, hub: &str, line: &str) -> Command {
    let mut command = workspace.command(&line.replace(" model ", " owner/tiny "));
    command.env("HF_ENDPOINT", hub).env("NO_PROXY", "*");
    command
}

#[test]
fn an_id_gives_the_same_bytes_as_its_folder_and_the_token_goes_nowhere_else() {
    let workspace = Workspace::new();
    let (hub, storage) = gated_hub(&workspace);
    let mut quantize = on_hub(&workspace, &hub.address, QUANTIZE);
    let printed = all_printed_by(quantize.env("HF_TOKEN", TOKEN));
    let from_hub = bytes_of(&workspace, "a.hexq");
    let mut eval = on_hub(&workspace, &hub.address, EVAL);
    all_printed_by(eval.args(["--token", TOKEN]));

    workspace.succeeds(QUANTIZE);
    assert!(from_hub == bytes_of(&workspace, "a.hexq"));
    assert!(!printed.contains(TOKEN));
    for head in hub.log.lock().unwrap().iter() {
        assert!(head.contains(TOKEN), "{head}");
    }
    for head in storage.log.lock().unwrap().iter() {
        assert!(!head.contains(TOKEN), "{head}");
    }
}

#[test]
fn an_address_is_an_id_and_a_server_that_stalls_is_asked_again() {
    let workspace = Workspace::new();
    let (hub, _) = gated_hub(&workspace);
    let proxy = stalling_proxy(hub);
    fs::write(workspace.path("saved"), TOKEN).unwrap();
    let line = "plan https://huggingface.co/owner/tiny/tree/main";
    let mut plan = on_hub(&workspace, &proxy, line);
    plan.env("HF_TOKEN_PATH", "saved");
    plan.env("HF_HUB_DOWNLOAD_TIMEOUT", "3");
    all_printed_by(&mut plan);
}

#[test]
fn a_refusal_says_how_to_get_access() {
    let workspace = Workspace::new();
    let (hub, _) = gated_hub(&workspace);
    workspace.fails(
        &mut on_hub(&workspace, &hub.address, QUANTIZE),
        &["owner/tiny", "401", "Request access", "give a read token"],
    );
    workspace.fails(
        on_hub(&workspace, &hub.address, QUANTIZE).args(["--token", "hf_other"]),
        &["403", "check that the token"],
    );
}
