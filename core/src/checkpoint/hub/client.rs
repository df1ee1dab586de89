//! Range requests to one repository: at one commit, with retries, and within the Hub's rate limit.

use std::cell::OnceCell;
use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;

use super::cache::is_commit;
use super::{DEFAULT_ENDPOINT, ModelId};
use crate::{Error, Result, error};

const RETRY_MILLISECONDS: [u64; 5] = [200, 500, 1000, 2000, 4000];
/// The Hub counts requests over five minutes, so a longer wait is not its rate limit.
const MAX_WAIT: Duration = Duration::from_secs(310);
const CHECK_CONNECTION: &str = "Check the connection, and try again.";

const OK: u16 = 200;
const PARTIAL_CONTENT: u16 = 206;
const UNAUTHORIZED: u16 = 401;
const FORBIDDEN: u16 = 403;
const NOT_FOUND: u16 = 404;
const REQUEST_TIMEOUT: u16 = 408;
const RANGE_NOT_SATISFIABLE: u16 = 416;
const TOO_MANY_REQUESTS: u16 = 429;
const FIRST_SERVER_ERROR: u16 = 500;

#[derive(Default)]
pub struct Response {
    pub status: u16,
    /// Names are in lower case. The headers of redirects, where the platform shows them, come before the last reply's.
    pub headers: Vec<(String, String)>,
    /// Whether another server than the Hub gave the last reply.
    pub is_from_elsewhere: bool,
    pub body: Vec<u8>,
}

#[async_trait(?Send)]
pub trait Http {
    /// Follows redirects, and sends the token to the first origin alone. A stall, or a body over
    /// [`crate::io::MAX_TEXT_BYTES`], is a failure, and a failure is its cause in words.
    async fn get(
        &self,
        url: &str,
        range: &str,
        token: Option<&str>,
    ) -> std::result::Result<Response, String>;
    async fn sleep(&self, duration: Duration);
}

pub(super) struct Client {
    pub http: Box<dyn Http>,
    pub endpoint: String,
    pub id: ModelId,
    pub token: Option<String>,
    /// What the revision stood for in the first reply. A push during a run then mixes no files of two commits.
    pub commit: OnceCell<String>,
}

/// Why a request gave no answer.
pub(super) enum Failure {
    /// No server replied at all.
    Unreachable(Error),
    Other(Error),
}

/// What came of one request, unless it failed in a way that trying again can't mend.
enum Attempt {
    /// The server sent the bytes, or said that there is no such file.
    Answered(Option<Response>),
    Retry {
        failure: Failure,
        asked_wait: Option<Duration>,
    },
}

/// Where a reply's body lies in its file.
#[derive(PartialEq)]
pub(super) struct Extent {
    pub start: u64,
    pub file_size: u64,
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let (Failure::Unreachable(error) | Failure::Other(error)) = failure;
        error
    }
}

impl Response {
    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.headers
            .iter()
            .rfind(|(own, _)| own == name)
            .map(|(_, value)| value.as_str())
    }

    /// Returns where the body lies in its file, or `None` if the body is not as long as the reply says.
    pub(super) fn extent(&self) -> Option<Extent> {
        let len = self.body.len() as u64;
        if self.status != PARTIAL_CONTENT {
            return Some(Extent {
                start: 0,
                file_size: len,
            });
        }
        // The header reads as `bytes 0-99/1000`, and its range includes its last byte.
        let range = self.header("content-range")?.strip_prefix("bytes ")?;
        let (span, file_size) = range.split_once('/')?;
        let (start, last) = span.split_once('-')?;
        let start: u64 = start.parse().ok()?;
        let last: u64 = last.parse().ok()?;
        let file_size: u64 = file_size.parse().ok()?;
        let is_whole = last < file_size && start.checked_add(len) == Some(last + 1);
        is_whole.then_some(Extent { start, file_size })
    }

    /// Returns how long the server asks us to wait.
    fn asked_wait(&self) -> Option<Duration> {
        let seconds = match self.seconds_until_reset() {
            Some(seconds) => seconds,
            None => self.header("retry-after")?.trim().parse().ok()?,
        };
        Some(Duration::from_secs(seconds))
    }

    /// The `RateLimit` header reads as `"resolvers";r=0;t=55`, with the seconds last.
    fn seconds_until_reset(&self) -> Option<u64> {
        if self.status != TOO_MANY_REQUESTS {
            return None;
        }
        let mut parts = self.header("ratelimit")?.split([';', ',']);
        let seconds = parts.find_map(|part| part.trim().strip_prefix("t="))?;
        seconds.parse().ok()
    }
}

fn escape(segment: &str) -> String {
    const KEPT: &percent_encoding::AsciiSet = &percent_encoding::NON_ALPHANUMERIC
        .remove(b'.')
        .remove(b'-')
        .remove(b'_');
    percent_encoding::utf8_percent_encode(segment, KEPT).to_string()
}

impl Client {
    /// Returns what messages call a file.
    pub fn name(&self, file: &str) -> String {
        format!("{}/{file}", self.id.repository)
    }

    fn url(&self, file: &str) -> String {
        let revision = escape(self.commit.get().unwrap_or(&self.id.revision));
        let path = Vec::from_iter(file.split('/').map(escape)).join("/");
        format!(
            "{}/{}/resolve/{revision}/{path}",
            self.endpoint, self.id.repository
        )
    }

    /// Fetches a range of a file, or returns `None` if there is no such file.
    pub async fn get(
        &self,
        file: &str,
        range: Range<u64>,
    ) -> std::result::Result<Option<Response>, Failure> {
        let range = format!("bytes={}-{}", range.start, range.end - 1);
        let mut delays = RETRY_MILLISECONDS.into_iter().map(Duration::from_millis);
        loop {
            let url = self.url(file);
            let attempt = match self.http.get(&url, &range, self.token.as_deref()).await {
                Ok(response) => self.judge(file, response).map_err(Failure::Other)?,
                Err(cause) => Attempt::Retry {
                    failure: Failure::Unreachable(self.gave_up(file, &cause, CHECK_CONNECTION)),
                    asked_wait: None,
                },
            };
            let (failure, asked_wait) = match attempt {
                Attempt::Answered(response) => return Ok(response),
                Attempt::Retry {
                    failure,
                    asked_wait,
                } => (failure, asked_wait),
            };
            let Some(delay) = delays.next() else {
                return Err(failure);
            };
            let wait = delay.max(asked_wait.unwrap_or_default());
            if wait > MAX_WAIT {
                return Err(failure);
            }
            self.http.sleep(wait).await;
        }
    }

    /// Decides whether a reply answers the request, and notes the commit that it names.
    fn judge(&self, file: &str, mut response: Response) -> Result<Attempt> {
        if let Some(commit) = response.header("x-repo-commit")
            && is_commit(commit)
        {
            self.commit.get_or_init(|| commit.into());
        }
        self.require_access(&response)?;

        let status = format!("status {}", response.status);
        let error = match response.status {
            OK | PARTIAL_CONTENT if response.extent().is_some() => {
                return Ok(Attempt::Answered(Some(response)));
            }
            // An empty file has no range.
            RANGE_NOT_SATISFIABLE => {
                response.body = Vec::new();
                return Ok(Attempt::Answered(Some(response)));
            }
            NOT_FOUND => return Ok(Attempt::Answered(None)),
            PARTIAL_CONTENT => self.gave_up(file, "the reply was cut short", CHECK_CONNECTION),
            TOO_MANY_REQUESTS => {
                let remedy = "The Hub limits requests: wait five minutes, or give a token.";
                self.gave_up(file, &status, remedy)
            }
            // The servers that hold large files refuse now and then, and a new redirect mends it.
            UNAUTHORIZED | FORBIDDEN | REQUEST_TIMEOUT | FIRST_SERVER_ERROR.. => {
                self.gave_up(file, &status, CHECK_CONNECTION)
            }
            _ => return Err(self.gave_up(file, &status, "Check the id.")),
        };
        Ok(Attempt::Retry {
            failure: Failure::Other(error),
            asked_wait: response.asked_wait(),
        })
    }

    fn gave_up(&self, file: &str, cause: &str, remedy: &str) -> Error {
        let name = self.name(file);
        error!(Io, "{name} can't be fetched: {cause}. {remedy}")
    }

    /// Fails if the Hub says that the repository or the revision is not there for us.
    fn require_access(&self, response: &Response) -> Result<()> {
        let id = &self.id.repository;
        let revision = &self.id.revision;
        let status = response.status;
        let token = match self.token {
            Some(_) => "check that the token belongs to that account and may read gated models",
            None => "give a read token",
        };
        let tokens = format!("{token} ({DEFAULT_ENDPOINT}/settings/tokens)");
        let request = format!("Request access at {DEFAULT_ENDPOINT}/{id}, and {tokens}.");
        let is_refused = matches!(status, UNAUTHORIZED | FORBIDDEN) && !response.is_from_elsewhere;
        let error = match response.header("x-error-code") {
            Some("RepoNotFound") => {
                error!(
                    Io,
                    "{id}: the Hub has no such model. Check the spelling or, if it is private, {tokens}."
                )
            }
            Some("RevisionNotFound") => {
                error!(
                    Io,
                    "{id} has no revision {revision:?}. Name one of its branches, tags or commits."
                )
            }
            Some("GatedRepo") => error!(
                Io,
                "{id}: the Hub refused access (status {status}): it is gated. {request}"
            ),
            _ if is_refused => error!(
                Io,
                "{id}: the Hub refused access (status {status}), so the model is gated, private or misspelt. {request}"
            ),
            _ => return Ok(()),
        };
        Err(error)
    }
}
