//! `joiner status --watch`: a view that follows the cluster. In a pipe, it prints the status again after each change.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use console::{Key as Press, Term};
use joiner_api::Time;
use joiner_engine::{Input, Preview};
use joiner_model::{Features, Key, Kind, Object};
use joiner_runtime::Change;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::{Arguments, NodeRow, Status, text};
use crate::output::{Format, is_closed, painted, printable};

/// Each with the figure that puts a node first when it is lowest.
type Order = (&'static str, fn(&NodeRow) -> f64);
const ORDERS: [Order; 5] = [
    ("pool", |_| 0.0),
    ("dearest", |row| -row.usd_per_hour.unwrap_or(0.0)),
    ("least CPU", |row| text::fullness([row], "cpu")),
    ("least memory", |row| text::fullness([row], "memory")),
    ("newest", |row| row.age_seconds.unwrap_or(0) as f64),
];

#[derive(Default)]
struct Mirror {
    objects: BTreeMap<Kind, BTreeMap<Key, Object>>,
    cloud_faults: BTreeMap<Kind, String>,
}

impl Mirror {
    fn follow(&mut self, change: Change) {
        match change {
            Change::Input(Input::Listed(kind, all)) => drop(self.objects.insert(kind, all.into_iter().collect())),
            Change::Input(Input::Changed(kind, key, object)) => {
                drop(self.objects.entry(kind).or_default().insert(key, object))
            }
            Change::Input(Input::Removed(kind, key, _)) => drop(self.objects.entry(kind).or_default().remove(&key)),
            Change::WatchProblem(kind, Some(trouble)) => drop(self.cloud_faults.insert(kind, trouble)),
            Change::WatchProblem(kind, None) => drop(self.cloud_faults.remove(&kind)),
            _ => {}
        }
    }

    /// `None` until every kind has been listed or refused.
    fn status(&self, arguments: &Arguments) -> anyhow::Result<Option<Status>> {
        if !Features::ALL.kinds().all(|kind| self.objects.contains_key(&kind) || self.cloud_faults.contains_key(&kind))
        {
            return Ok(None);
        }
        if let Some(trouble) = self.cloud_faults.get(&Kind::Node).filter(|_| !self.objects.contains_key(&Kind::Node)) {
            anyhow::bail!("{trouble}");
        }
        let all = || self.objects.values().flatten();
        let classes =
            all().filter_map(|(_, object)| if let Object::Class(class) = object { Some(&**class) } else { None });
        let nodes = all().filter_map(|(_, object)| if let Object::Node(node) = object { Some(node) } else { None });
        let (region, prices) = arguments.scene.catalog.load(classes, nodes)?;
        let objects = all().map(|(key, object)| (key.clone(), object.clone()));
        let mut preview = Preview::new(
            arguments.scene.settings(self.objects.get(&Kind::DeviceClass).is_some_and(|all| !all.is_empty())),
            Time::now(),
            objects,
            |class| crate::scene::catalog(&region, class),
        );
        Ok(Some(Status::of(&mut preview, prices, arguments)))
    }
}

/// The terminal's second screen, until it is dropped.
struct Screen {
    term: Term,
    order: usize,
    first_row: usize,
    is_wide: bool,
}

impl Screen {
    fn open(is_wide: bool) -> anyhow::Result<Self> {
        let mut term = Term::stdout();
        term.write_all(b"\x1b[?1049h\x1b[?25l")?;
        Ok(Self { term, order: 0, first_row: 0, is_wide })
    }

    /// Returns false to quit.
    fn press(&mut self, key: &Press) -> bool {
        let page = usize::from(self.term.size().0) / 2;
        match key {
            Press::Char('q') | Press::CtrlC | Press::Escape => return false,
            Press::Char('s') => (self.order, self.first_row) = ((self.order + 1) % ORDERS.len(), 0),
            Press::Char('w') => self.is_wide = !self.is_wide,
            Press::ArrowDown | Press::Char('j') => self.first_row += 1,
            Press::ArrowUp | Press::Char('k') => self.first_row = self.first_row.saturating_sub(1),
            Press::PageDown | Press::ArrowRight | Press::Char(' ') => self.first_row += page,
            Press::PageUp | Press::ArrowLeft => self.first_row = self.first_row.saturating_sub(page),
            _ => {}
        }
        true
    }

    fn draw(&mut self, status: &mut Status, trouble: Option<&String>) -> anyhow::Result<()> {
        let ((height, width), (order, rank)) = (self.term.size(), ORDERS[self.order]);
        status
            .nodes
            .sort_by(|a, b| rank(a).total_cmp(&rank(b)).then((&a.node_pool, &a.name).cmp(&(&b.node_pool, &b.name))));
        let (overview, table) = (text::overview(status), text::nodes(&status.nodes, self.is_wide));
        let mut lines: Vec<&str> =
            overview.lines().take(usize::from(height) / 2).chain([""]).chain(table.lines().take(1)).collect();
        let room = usize::from(height).saturating_sub(lines.len() + 2);
        self.first_row = self.first_row.min(status.nodes.len().saturating_sub(room));
        lines.extend(table.lines().skip(1 + self.first_row).take(room));
        let footer = trouble.map_or_else(|| text::price_note(status), |trouble| format!("Cannot keep up: {trouble}"));
        let keys = format!("q quit   s sort ({order})   w wide   arrows scroll ({} above)", self.first_row);
        lines.extend([footer.as_str(), keys.as_str()]);
        let fitted =
            |line: &&str| painted(&console::truncate_str(&printable(line), usize::from(width).saturating_sub(1), "…"));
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
    let ((changes, mut inbox), (keys, mut presses)) = (mpsc::channel(1024), mpsc::channel(16));
    Features::ALL
        .kinds()
        .for_each(|kind| drop(tokio::spawn(joiner_runtime::watch(api.clone(), kind, changes.clone()))));
    let format = arguments.output.output;
    let has_screen = Term::stdout().is_term() && matches!(format, Format::Text | Format::Wide);
    let (mut mirror, mut screen, mut status) = (Mirror::default(), None, None);
    let (mut next_look, mut is_stale) = (Instant::now(), true);
    loop {
        tokio::select! {
            Some(change) = inbox.recv() => {
                mirror.follow(change);
                is_stale = true;
                continue;
            }
            Some(key) = presses.recv() => if !screen.as_mut().is_some_and(|screen: &mut Screen| screen.press(&key)) {
                return Ok(());
            },
            () = tokio::time::sleep_until(next_look) => {
                let began = Instant::now();
                if std::mem::take(&mut is_stale) || has_screen {
                    status = mirror.status(arguments)?;
                }
                // However large the cluster, the view takes a fraction of one core.
                next_look = Instant::now() + (4 * began.elapsed()).max(Duration::from_secs(1));
            }
        }
        if !has_screen {
            status
                .take()
                .iter()
                .try_for_each(|status| arguments.output.print(status, |is_wide| text::render(status, is_wide)))?;
            if is_closed() {
                return Ok(());
            }
        } else if let Some(status) = &mut status {
            if screen.is_none() {
                let keys = keys.clone();
                screen = Some(Screen::open(format == Format::Wide)?);
                std::thread::spawn(move || read_keys(&keys));
            }
            screen.iter_mut().try_for_each(|screen| screen.draw(status, mirror.cloud_faults.values().next()))?;
        }
    }
}
