//! `joiner status --watch`: a view that follows the cluster. In a pipe, it prints the status again after each change.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use console::{Key as Press, Term};
use joiner_api::Time;
use joiner_api::aws::AWS;
use joiner_engine::{Input, Preview};
use joiner_model::{Features, Key, Kind, Object};
use joiner_runtime::{Api, Change};
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::{Arguments, NodeRow, Status, text};
use crate::activity::Activity;
use crate::output::{Format, Line, is_closed, printable};

const LEASE_PERIOD: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
enum SortOrder {
    Pool,
    MaxPrice,
    MinCpu,
    MinMemory,
    Newest,
}

impl SortOrder {
    fn label(self) -> &'static str {
        match self {
            Self::Pool => "pool",
            Self::MaxPrice => "dearest",
            Self::MinCpu => "least CPU",
            Self::MinMemory => "least memory",
            Self::Newest => "newest",
        }
    }

    fn next(self) -> Self {
        match self {
            Self::Pool => Self::MaxPrice,
            Self::MaxPrice => Self::MinCpu,
            Self::MinCpu => Self::MinMemory,
            Self::MinMemory => Self::Newest,
            Self::Newest => Self::Pool,
        }
    }

    /// The node with the lowest rank comes first.
    fn rank(self, row: &NodeRow) -> f64 {
        match self {
            Self::Pool => 0.0,
            Self::MaxPrice => -row.usd_per_hour.unwrap_or(0.0),
            Self::MinCpu => text::utilization([row], "cpu"),
            Self::MinMemory => text::utilization([row], "memory"),
            Self::Newest => row.age_seconds.unwrap_or(0) as f64,
        }
    }
}

/// The objects that the watches have sent, and why any kind cannot be watched.
#[derive(Default)]
struct Cache {
    objects: BTreeMap<Kind, BTreeMap<Key, Object>>,
    watch_problems: BTreeMap<Kind, String>,
    leases: Vec<Value>,
    /// When the leases were read.
    leases_read_at: Time,
}

impl Cache {
    fn follow(&mut self, change: Change) {
        match change {
            Change::Input(Input::Listed(kind, all)) => {
                self.objects.insert(kind, all.into_iter().collect());
            }
            Change::Input(Input::Changed(kind, key, object)) => {
                self.objects.entry(kind).or_default().insert(key, object);
            }
            Change::Input(Input::Removed(kind, key, _)) => {
                self.objects.entry(kind).or_default().remove(&key);
            }
            Change::WatchProblem(kind, Some(problem)) => {
                self.watch_problems.insert(kind, problem);
            }
            Change::WatchProblem(kind, None) => {
                self.watch_problems.remove(&kind);
            }
            _ => {}
        }
    }

    /// Returns `None` until every kind has been listed or refused.
    fn status(&self, arguments: &Arguments) -> anyhow::Result<Option<Status>> {
        if !Features::ALL
            .kinds(&AWS)
            .all(|kind| self.objects.contains_key(&kind) || self.watch_problems.contains_key(&kind))
        {
            return Ok(None);
        }
        if let Some(problem) = self.watch_problems.get(&Kind::Node).filter(|_| !self.objects.contains_key(&Kind::Node))
        {
            anyhow::bail!("{problem}");
        }
        let all = || self.objects.values().flatten();
        let classes: Vec<joiner_api::Ec2NodeClass> = all()
            .filter_map(|(_, object)| if let Object::Class(class) = object { class.to_typed().ok() } else { None })
            .collect();
        let nodes = all().filter_map(|(_, object)| if let Object::Node(node) = object { Some(node) } else { None });
        let (region, prices) = arguments.scene.catalog.load(&[], classes.iter(), nodes)?;
        let objects = all().map(|(key, object)| (key.clone(), object.clone()));
        let mut preview = Preview::new(
            arguments.scene.settings(self.objects.get(&Kind::DeviceClass).is_some_and(|all| !all.is_empty())),
            Time::now(),
            objects,
            |class| Some(crate::scene::catalog(&region, &class.to_typed().ok()?, arguments.scene.aws_gates())),
        );
        Ok(Some(Status::of(&mut preview, &self.activity(), prices, arguments)))
    }

    fn activity(&self) -> Activity<'static> {
        Activity::new(&self.leases, &[], self.leases_read_at)
    }

    /// Reads the leases every few seconds. Returns whether a controller has come or gone.
    async fn follow_leases(&mut self, api: &Api) -> bool {
        let had_outage = self.activity().outage().is_some();
        if Time::now() >= self.leases_read_at + LEASE_PERIOD {
            self.leases = crate::activity::leases(api).await;
            self.leases_read_at = Time::now();
        }
        had_outage != self.activity().outage().is_some()
    }
}

/// The terminal's second screen, until it is dropped.
struct Screen {
    term: Term,
    order: SortOrder,
    first_row: usize,
    is_wide: bool,
}

impl Screen {
    fn open(is_wide: bool) -> anyhow::Result<Self> {
        let mut term = Term::stdout();
        term.write_all(b"\x1b[?1049h\x1b[?25l")?;
        Ok(Self { term, order: SortOrder::Pool, first_row: 0, is_wide })
    }

    /// Returns false to quit.
    fn press(&mut self, key: &Press) -> bool {
        let page = usize::from(self.term.size().0) / 2;
        match key {
            Press::Char('q') | Press::CtrlC | Press::Escape => return false,
            Press::Char('s') => {
                self.order = self.order.next();
                self.first_row = 0;
            }
            Press::Char('w') => self.is_wide = !self.is_wide,
            Press::ArrowDown | Press::Char('j') => self.first_row += 1,
            Press::ArrowUp | Press::Char('k') => self.first_row = self.first_row.saturating_sub(1),
            Press::PageDown | Press::ArrowRight | Press::Char(' ') => self.first_row += page,
            Press::PageUp | Press::ArrowLeft => self.first_row = self.first_row.saturating_sub(page),
            _ => {}
        }
        true
    }

    fn draw(&mut self, status: &mut Status, problem: Option<&String>) -> anyhow::Result<()> {
        let (height, width) = self.term.size();
        let order = self.order;
        status.nodes.sort_by(|a, b| {
            order.rank(a).total_cmp(&order.rank(b)).then((&a.node_pool, &a.name).cmp(&(&b.node_pool, &b.name)))
        });
        let mut table = text::nodes(&status.nodes, self.is_wide).into_iter();
        let mut lines = text::overview(status);
        lines.truncate(usize::from(height) / 2);
        lines.push(Line::plain(""));
        lines.extend(table.next());
        let room = usize::from(height).saturating_sub(lines.len() + 2);
        self.first_row = self.first_row.min(status.nodes.len().saturating_sub(room));
        lines.extend(table.skip(self.first_row).take(room));
        lines.push(Line::plain(match problem {
            Some(problem) => format!("Cannot keep up: {problem}"),
            None => text::price_note(status),
        }));
        let keys = format!("q quit   s sort ({})   w wide   arrows scroll ({} above)", order.label(), self.first_row);
        lines.push(Line::plain(keys));
        let fitted = |line: &Line| {
            // A line break in a message would push the rest of the frame down.
            let text = printable(&line.text).replace('\n', " ");
            Line::new(line.tone, console::truncate_str(&text, usize::from(width).saturating_sub(1), "…")).styled()
        };
        let frame: Vec<String> = lines.iter().map(fitted).collect();
        Ok(self.term.write_all(format!("\x1b[H{}\x1b[J", frame.join("\x1b[K\r\n")).as_bytes())?)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // Nothing is left to tell of a terminal that is gone.
        let _ = self.term.write_all(b"\x1b[?25h\x1b[?1049l");
    }
}

/// The terminal is raw only during a read, so none is begun after a key that ends the view.
fn read_keys(keys: &mpsc::Sender<Press>) {
    while let Ok(key) = Term::stdout().read_key_raw() {
        let is_last = matches!(key, Press::Char('q') | Press::CtrlC | Press::Escape);
        if keys.blocking_send(key).is_err() || is_last {
            return;
        }
    }
}

pub async fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let api = arguments.cluster.connect().await?;
    let (changes, mut inbox) = mpsc::channel(1024);
    let (keys, mut presses) = mpsc::channel(16);
    for kind in Features::ALL.kinds(&AWS) {
        tokio::spawn(joiner_runtime::watch(api.clone(), kind, changes.clone()));
    }
    let format = arguments.output.output;
    let has_screen = Term::stdout().is_term() && matches!(format, Format::Text | Format::Wide);
    let mut cache = Cache::default();
    let mut screen = None;
    let mut status = None;
    let mut next_refresh = Instant::now();
    let mut is_stale = true;
    loop {
        tokio::select! {
            Some(change) = inbox.recv() => {
                cache.follow(change);
                is_stale = true;
                continue;
            }
            Some(key) = presses.recv() => if !screen.as_mut().is_some_and(|screen: &mut Screen| screen.press(&key)) {
                return Ok(());
            },
            () = tokio::time::sleep_until(next_refresh) => {
                is_stale |= cache.follow_leases(&api).await;
                let began = Instant::now();
                if std::mem::take(&mut is_stale) || has_screen {
                    status = cache.status(arguments)?;
                }
                // However large the cluster, the view takes a fraction of one core.
                next_refresh = Instant::now() + (4 * began.elapsed()).max(Duration::from_secs(1));
            }
        }
        if !has_screen {
            if let Some(status) = status.take() {
                arguments.output.print(&status, |is_wide| text::render(&status, is_wide))?;
            }
            if is_closed() {
                return Ok(());
            }
        } else if let Some(status) = &mut status {
            if screen.is_none() {
                let keys = keys.clone();
                screen = Some(Screen::open(format == Format::Wide)?);
                std::thread::spawn(move || read_keys(&keys));
            }
            if let Some(screen) = &mut screen {
                screen.draw(status, cache.watch_problems.values().next())?;
            }
        }
    }
}
