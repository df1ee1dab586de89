//! Puts a report's grades into words.

use super::Grade;

pub struct Grades {
    pub built_in: Grade,
    /// This is the grade on the user's own data, if they brought enough to hold some out.
    pub own: Option<Grade>,
}

/// The words of a verdict that depend on the task.
pub struct Wording<'a> {
    /// What the model reads, such as "text".
    pub data: &'a str,
    /// What a good model does much as the original does, such as "it answers".
    pub good: &'a str,
    /// What to expect from a ruined model.
    pub ruined: &'a str,
    /// The likely cause of a poor grade, and what to try.
    pub advice: &'a str,
}

impl Grades {
    pub fn worse(&self) -> Grade {
        self.own.map_or(self.built_in, |own| own.max(self.built_in))
    }

    pub fn verdict(&self, wording: Wording) -> String {
        let Wording {
            data,
            good,
            ruined,
            advice,
        } = wording;
        let on = match self.own {
            Some(own) if own > self.built_in => format!(" on your {data}"),
            Some(own) if own < self.built_in => format!(" on the built-in {data}"),
            _ => String::new(),
        };
        match self.worse() {
            Grade::Excellent => "Excellent: it is hard to tell from the original.".into(),
            Grade::Good => format!("Good{on}: {good} much as the original does."),
            Grade::Degraded => {
                format!("Degraded{on}: it is noticeably worse than the original. {advice}")
            }
            Grade::Ruined => format!("Ruined{on}: expect {ruined} from it. {advice}"),
        }
    }
}
