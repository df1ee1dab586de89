//! The Hub's client, against a scripted server and a clock that only records.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
use hexquant_core::checkpoint::hub::{Cache, Environment, Http, Hub, ModelId, Response};
use hexquant_core::io::{FileList, Folder, MemoryFile, MemoryWorkspace, Source, Store, Workspace};
use pollster::block_on;

use crate::support::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
/// Every file on the server is two chunks of a download long, and a little more.
const SIZE: usize = 68_000_000;

#[derive(Default)]
struct Log {
    /// The address of each request.
    requests: Vec<String>,
    waits: Vec<Duration>,
    /// The server gives these, from the last to the first, before any real answer.
    failures: Vec<Result<Response, String>>,
}

#[derive(Clone, Default)]
struct Server {
    log: Rc<RefCell<Log>>,
}

fn byte_at(place: usize) -> u8 {
    (place % 251) as u8
}

fn failure(status: u16, (name, value): (&str, &str)) -> Result<Response, String> {
    Ok(Response {
        status,
        headers: vec![(name.into(), value.into())],
        ..Response::default()
    })
}

/// Answers a request for a range such as `bytes=0-99`.
fn answer(range: &str) -> Response {
    let span = range.strip_prefix("bytes=").unwrap();
    let (first, last) = span.split_once('-').unwrap();
    let first: usize = first.parse().unwrap();
    let last: usize = last.parse().unwrap();
    let content_range = format!("bytes {first}-{last}/{SIZE}");
    Response {
        status: 206,
        headers: vec![
            ("content-range".into(), content_range),
            ("etag".into(), "1".into()),
            ("x-repo-commit".into(), COMMIT.into()),
        ],
        body: (first..=last).map(byte_at).collect(),
        ..Response::default()
    }
}

#[async_trait(?Send)]
impl Http for Server {
    async fn get(&self, url: &str, range: &str, _: Option<&str>) -> Result<Response, String> {
        let mut log = self.log.borrow_mut();
        log.requests.push(url.into());
        log.failures.pop().unwrap_or_else(|| Ok(answer(range)))
    }

    async fn sleep(&self, duration: Duration) {
        self.log.borrow_mut().waits.push(duration);
    }
}

impl Server {
    fn failing(failures: impl IntoIterator<Item = Result<Response, String>>) -> Self {
        let server = Self::default();
        server.log.borrow_mut().failures.extend(failures);
        server
    }

    fn hub(&self, cache: Option<Cache>) -> Hub {
        let http = Box::new(self.clone());
        Hub::new(http, Some("hub:"), "owner/name", None, cache).unwrap()
    }

    fn requests(&self) -> Vec<String> {
        self.log.borrow().requests.clone()
    }
}

#[test]
fn a_pasted_address_is_an_id() {
    for (text, revision) in [
        ("owner/Name-1.5B", "main"),
        (" hf:owner/Name-1.5B@v2 ", "v2"),
        ("https://huggingface.co/owner/Name-1.5B/", "main"),
        ("hf.co/owner/Name-1.5B?library=transformers", "main"),
        ("https://huggingface.co/owner/Name-1.5B.git", "main"),
        (
            "https://huggingface.co/owner/Name-1.5B/tree/refs%2Fpr%2F3",
            "refs/pr/3",
        ),
        (
            "https://huggingface.co/owner/Name-1.5B/blob/v2/config.json",
            "v2",
        ),
    ] {
        let expected = ModelId {
            repository: "owner/Name-1.5B".into(),
            revision: revision.into(),
        };
        assert_eq!(ModelId::parse(text), Some(expected));
    }
    for text in [
        "name",
        "https://example.com/owner/name",
        "hf.co/owner/name/tree/main/onnx",
        "owner/name@a/../b",
    ] {
        assert_eq!(ModelId::parse(text), None, "{text}");
    }
}

#[test]
fn the_rate_limit_is_waited_out_and_a_passing_refusal_is_tried_again() {
    let from_storage = Ok(Response {
        status: 403,
        is_from_elsewhere: true,
        ..Response::default()
    });
    let limited = failure(429, ("ratelimit", "\"resolvers\";r=0;t=280"));
    let busy = failure(503, ("retry-after", "7"));
    let server = Server::failing([from_storage, busy, limited]);
    assert!(block_on(server.hub(None).open("a")).unwrap().is_some());
    let expected_waits = [280, 7, 1].map(Duration::from_secs);
    assert_eq!(server.log.borrow().waits, expected_waits);
}

#[test]
fn what_is_missing_is_told_apart() {
    let open = |status, code| {
        let server = Server::failing([failure(status, ("x-error-code", code))]);
        block_on(server.hub(None).open("a"))
    };
    assert_refused(open(401, "RepoNotFound"), &["no such model"]);
    assert_refused(open(404, "RevisionNotFound"), &["no revision \"main\""]);
    assert_refused(open(403, "GatedRepo"), &["gated", "Request access"]);
    assert!(open(404, "EntryNotFound").unwrap().is_none());
}

#[test]
fn every_file_comes_from_the_commit_of_the_first() {
    let server = Server::default();
    let hub = server.hub(None);
    let first = block_on(hub.open("a")).unwrap().unwrap();
    block_on(hub.open("folder/b")).unwrap();
    block_on(first.read(200_000, 1)).unwrap();
    let expected = [
        "hub:/owner/name/resolve/main/a".to_owned(),
        format!("hub:/owner/name/resolve/{COMMIT}/folder/b"),
        format!("hub:/owner/name/resolve/{COMMIT}/a"),
    ];
    assert_eq!(server.requests(), expected);
}

/// A workspace that remembers the first file that is opened in it, which is a download's copy.
#[derive(Default)]
struct Downloads {
    files: MemoryWorkspace,
    copy: RefCell<Option<Rc<MemoryFile>>>,
}

#[async_trait(?Send)]
impl Workspace for Downloads {
    fn name(&self) -> &str {
        "downloads"
    }

    async fn open(&self, file: &str) -> hexquant_core::Result<Rc<dyn Store>> {
        self.copy.borrow_mut().get_or_insert(self.files.file(file));
        self.files.open(file).await
    }

    async fn has_room(&self, _: u64) -> bool {
        true
    }
}

#[test]
fn a_resumed_download_fetches_again_from_where_it_is_damaged() {
    const PLACE: usize = 40_000_000;
    let workspace = Downloads::default();
    let chunks_downloaded = || {
        let server = Server::default();
        let hub = server.hub(None);
        let file = block_on(hub.open("a")).unwrap().unwrap();
        block_on(hub.download(&workspace, &|_| ())).unwrap();
        let byte = block_on(file.read(PLACE as u64, 1)).unwrap();
        assert_eq!(byte, [byte_at(PLACE)]);
        // The first request only opened the file.
        server.requests().len() - 1
    };
    assert_eq!(chunks_downloaded(), 3);
    assert_eq!(chunks_downloaded(), 0);

    let copy = workspace.copy.borrow().clone().unwrap();
    copy.bytes.borrow_mut()[PLACE] ^= 1;
    assert_eq!(chunks_downloaded(), 2);
}

#[test]
fn the_standard_cache_saves_the_download_and_serves_offline() {
    let weights = MemoryFile::new("cached", Vec::from_iter((0..SIZE).map(byte_at)));
    let files: [(String, Rc<dyn Source>); 2] = [
        (
            "models--owner--name/refs/main".into(),
            MemoryFile::new("main", COMMIT),
        ),
        (format!("models--owner--name/snapshots/{COMMIT}/a"), weights),
    ];
    let folder = Rc::new(FileList {
        name: "the cache".into(),
        files: files.into(),
    });
    let unreachable = Server::failing((0..9).map(|_| Err("no route".into())));
    for (server, offline, requests) in [
        (Server::default(), false, 1),
        (Server::default(), true, 0),
        (unreachable, false, 6),
    ] {
        let cache = Cache {
            folder: folder.clone(),
            offline,
        };
        let hub = server.hub(Some(cache));
        assert_eq!(block_on(hub.open("a")).unwrap().unwrap().name(), "cached");
        assert_eq!(hub.remote_bytes(), 0);
        assert_eq!(server.requests().len(), requests);
    }
    let empty = Rc::new(FileList {
        name: "the cache".into(),
        files: [].into(),
    });
    let cache = Cache {
        folder: empty,
        offline: true,
    };
    let hub = Server::default().hub(Some(cache));
    assert_refused(
        block_on(hub.open("a")),
        &["HF_HUB_OFFLINE", "owner/name is not in the cache"],
    );
}

#[test]
fn the_environment_is_read_as_the_standard_client_reads_it() {
    let places = |variables: &[(&str, &str)]| {
        let look_up = |name: &str| {
            let (_, value) = variables.iter().find(|(own, _)| *own == name)?;
            Some(value.to_string())
        };
        let found = Environment::read("/me", look_up);
        [found.cache, found.token_path]
    };
    assert_eq!(
        places(&[]),
        ["/me/.cache/huggingface/hub", "/me/.cache/huggingface/token"]
    );
    assert_eq!(
        places(&[("XDG_CACHE_HOME", "/x")]),
        ["/x/huggingface/hub", "/x/huggingface/token"]
    );
    assert_eq!(
        places(&[("XDG_CACHE_HOME", "/x"), ("HF_HOME", "~/h")]),
        ["/me/h/hub", "/me/h/token"]
    );
    assert_eq!(
        places(&[
            ("HF_HOME", "/h"),
            ("HF_HUB_CACHE", "/c"),
            ("HF_TOKEN_PATH", "/t")
        ]),
        ["/c", "/t"]
    );
}
