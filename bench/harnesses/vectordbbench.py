"""batchivf for VectorDBBench: python -m bench.harnesses.vectordbbench --dsn ... --case-type ...

The harness has a closed list of databases, so batchivf runs in the place of its "test" one, with
the label batchivf.  The table harness_items is replaced.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click
import psycopg
from pydantic import BaseModel, SecretStr
from vectordb_bench.backend.clients import DB
from vectordb_bench.backend.clients.api import DBCaseConfig, DBConfig, MetricType, VectorDB
from vectordb_bench.backend.filter import FilterOp
from vectordb_bench.cli.cli import CommonTypedDict, click_parameter_decorators_from_typed_dict, run

from bench.harnesses.ann_benchmarks.table import Table

METRICS = {MetricType.COSINE: "cosine", MetricType.IP: "ip", MetricType.L2: "l2"}


class BatchIvfConfig(DBConfig):
    dsn: SecretStr

    def to_dict(self) -> dict[str, str]:
        return {"dsn": self.dsn.get_secret_value()}


class BatchIvfCaseConfig(BaseModel, DBCaseConfig):
    """The harness fills in the data set's metric."""

    metric_type: MetricType | None = None
    options: dict[str, str]
    recall: float

    def index_param(self) -> dict[str, str]:
        return self.options

    def search_param(self) -> dict[str, float]:
        return {"batchivf.recall": self.recall}


class BatchIvf(VectorDB):
    """The client.  The harness pickles it, so it has a connection only inside init()."""

    name = "batchivf"
    supported_filter_types = (FilterOp.NonFilter, FilterOp.NumGE, FilterOp.StrEqual)
    thread_safe = False
    table: Table

    def __init__(
        self,
        dim: int,
        db_config: dict[str, str],
        db_case_config: BatchIvfCaseConfig,
        drop_old: bool = False,
        with_scalar_labels: bool = False,
        **_: Any,
    ) -> None:
        self.dsn, self.case, self.keyed = db_config["dsn"], db_case_config, with_scalar_labels
        if drop_old:
            with self.init():
                self.table.create()

    @contextmanager
    def init(self) -> Iterator[None]:
        self.table = Table(self.dsn, METRICS[self.case.metric_type])
        try:
            for name, value in self.case.search_param().items():
                self.table.set(name, value)
            yield
        finally:
            self.table.conn.close()
            del self.table

    def insert_embeddings(
        self,
        embeddings: Any,
        metadata: Sequence[int],
        labels_data: Sequence[str] | None = None,
        **_: Any,
    ) -> tuple[int, Exception | None]:
        try:
            self.table.insert(metadata, embeddings, labels_data)
        except psycopg.Error as error:
            return 0, error
        return len(metadata), None

    def optimize(self, data_size: int | None = None) -> None:
        self.table.index(self.case.index_param(), self.keyed)

    def prepare_filter(self, filters: Any) -> None:
        if filters.type == FilterOp.NumGE:
            self.table.filter("id >= $1", filters.int_value)
        elif filters.type == FilterOp.StrEqual:
            self.table.filter("label = $1", filters.label_value)

    def search_embedding(self, query: Any, k: int = 100, **_: Any) -> list[int]:
        return self.table.search([query], k)[0]


# This stands outside main() because the harness's workers import the module afresh.
others_client = DB.init_cls.fget
DB.init_cls = property(lambda db: BatchIvf if db is DB.Test else others_client(db))


def main(dsn: str, recall: float, option: Sequence[tuple[str, str]], **parameters: Any) -> None:
    """Measure batchivf."""
    config = BatchIvfConfig(
        dsn=SecretStr(dsn), db_label=f"batchivf {parameters['db_label']}".strip()
    )
    run(DB.Test, config, BatchIvfCaseConfig(options=dict(option), recall=recall), **parameters)


if __name__ == "__main__":
    own = [
        click.Option(["--dsn"], required=True, help="a scratch database's connection string"),
        click.Option(["--recall"], default=0.95, help="the recall to aim for"),
        click.Option(["--option"], nargs=2, multiple=True, help="an index option and its value"),
    ]
    with_common = click_parameter_decorators_from_typed_dict(CommonTypedDict)
    click.command("batchivf", params=own)(with_common(main))()
