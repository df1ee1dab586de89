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

#[derive(Default)]
pub struct Response {
    pub status: u16,
    /// With names in lower case. Those of redirects, where the platform shows them, come before the last reply's.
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

    /// Where the body starts in the file, and the file's size, if the body is as long as it should be.
    pub(super) fn extent(&self) -> Option<(u64, u64)> {
        if self.status != 206 {
            return Some((0, self.body.len() as u64));
        }
        let (span, size) = self
            .header("content-range")?
            .strip_prefix("bytes ")?
            .split_once('/')?;
        let (first, last) = span.split_once('-')?;
        let [first, last, size] = [first, last, size].map(|number| number.parse::<u64>().ok());
        (first?.checked_add(self.body.len() as u64)? == last?.checked_add(1)? && last < size)
            .then_some((first?, size?))
    }

    /// How long the server asks us to wait. `RateLimit` reads as `"resolvers";r=0;t=55`, with the seconds last.
    fn asked_wait(&self) -> Option<Duration> {
        let until_reset = || {
            let limit = self.header("ratelimit").filter(|_| self.status == 429)?;
            limit
                .split([';', ','])
                .find_map(|part| part.trim().strip_prefix("t="))?
                .parse()
                .ok()
        };
        let seconds = until_reset().or_else(|| self.header("retry-after")?.trim().parse().ok());
        seconds.map(Duration::from_secs)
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
    /// What messages call a file.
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

    /// `None` if there is no such file.
    pub async fn get(
        &self,
        file: &str,
        range: Range<u64>,
    ) -> std::result::Result<Option<Response>, Failure> {
        let range = format!("bytes={}-{}", range.start, range.end - 1);
        let gave_up = |cause: &str, remedy: &str| {
            error!(
                Io,
                "{} can't be fetched: {cause}. {remedy}",
                self.name(file)
            )
        };
        let mut delays = RETRY_MILLISECONDS.into_iter().map(Duration::from_millis);
        loop {
            let mut asked_wait = None;
            let failure = match self
                .http
                .get(&self.url(file), &range, self.token.as_deref())
                .await
            {
                Err(cause) => {
                    Failure::Unreachable(gave_up(&cause, "Check the connection, and try again."))
                }
                Ok(response) => {
                    if let Some(commit) = response
                        .header("x-repo-commit")
                        .filter(|commit| is_commit(commit))
                    {
                        self.commit.get_or_init(|| commit.into());
                    }
                    self.require_access(&response).map_err(Failure::Other)?;
                    asked_wait = response.asked_wait();
                    let status = format!("status {}", response.status);
                    Failure::Other(match response.status {
                        200 | 206 if response.extent().is_some() => return Ok(Some(response)),
                        // An empty file has no range.
                        416 => {
                            return Ok(Some(Response {
                                body: Vec::new(),
                                ..response
                            }));
                        }
                        404 => return Ok(None),
                        206 => gave_up(
                            "the reply was cut short",
                            "Check the connection, and try again.",
                        ),
                        429 => gave_up(
                            &status,
                            "The Hub limits requests: wait five minutes, or give a token.",
                        ),
                        // The servers that hold large files refuse now and then, and a new redirect mends it.
                        401 | 403 | 408 | 500.. => {
                            gave_up(&status, "Check the connection, and try again.")
                        }
                        _ => return Err(Failure::Other(gave_up(&status, "Check the id."))),
                    })
                }
            };
            match delays
                .next()
                .map(|delay| delay.max(asked_wait.unwrap_or_default()))
            {
                Some(wait) if wait <= MAX_WAIT => self.http.sleep(wait).await,
                _ => return Err(failure),
            }
        }
    }

    /// Fails if the Hub says that the repository or the revision is not there for us.
    fn require_access(&self, response: &Response) -> Result<()> {
        let ModelId {
            repository: id,
            revision,
        } = &self.id;
        let status = response.status;
        let token = match self.token {
            Some(_) => "check that the token belongs to that account and may read gated models",
            None => "give a read token",
        };
        let tokens = format!("{token} ({DEFAULT_ENDPOINT}/settings/tokens)");
        let request = format!("Request access at {DEFAULT_ENDPOINT}/{id}, and {tokens}.");
        Err(match response.header("x-error-code") {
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
            _ if matches!(status, 401 | 403) && !response.is_from_elsewhere => error!(
                Io,
                "{id}: the Hub refused access (status {status}), so the model is gated, private or misspelt. {request}"
            ),
            _ => return Ok(()),
        })
    }
}
