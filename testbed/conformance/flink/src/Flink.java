import static java.util.concurrent.TimeUnit.SECONDS;

import java.nio.file.Files;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.functions.RichMapFunction;
import org.apache.flink.api.common.restartstrategy.RestartStrategies;
import org.apache.flink.api.common.serialization.SimpleStringSchema;
import org.apache.flink.api.common.state.ValueState;
import org.apache.flink.api.common.state.ValueStateDescriptor;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.connector.base.DeliveryGuarantee;
import org.apache.flink.connector.pulsar.sink.PulsarSink;
import org.apache.flink.connector.pulsar.source.PulsarSource;
import org.apache.flink.connector.pulsar.source.PulsarSourceBuilder;
import org.apache.flink.connector.pulsar.source.PulsarSourceOptions;
import org.apache.flink.connector.pulsar.source.enumerator.cursor.StartCursor;
import org.apache.flink.connector.pulsar.source.enumerator.cursor.StopCursor;
import org.apache.flink.core.execution.JobClient;
import org.apache.flink.core.execution.SavepointFormatType;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.pulsar.client.api.Consumer;
import org.apache.pulsar.client.api.MessageId;
import org.apache.pulsar.client.api.Producer;
import org.apache.pulsar.client.api.PulsarClient;
import org.apache.pulsar.client.api.Schema;

/**
 * Jobs on a Flink cluster in this process. The copying job numbers what it reads in checkpointed state, so its output shows a
 * message that the source skipped, or gave twice within one line of checkpoints.
 */
public final class Flink extends Checks {
    private static final String CRASH = "crash";
    /** The jobs that have crashed once. */
    private static final Set<String> CRASHED = ConcurrentHashMap.newKeySet();

    private PulsarClient client;
    private JobClient running;

    private Producer<String> producerOf(String topic) throws Exception {
        client = client == null ? connect("STANDALONE_PULSAR") : client;
        return keep(client.newProducer(Schema.STRING).topic(topic).batchingMaxMessages(7).create());
    }

    private String path() {
        return "/admin/v2/persistent/public/default/" + name;
    }

    /** A restored job reads again what was acked since, so the topic must retain it. */
    private void partition(int partitions) throws Exception {
        call("STANDALONE_HTTP", "POST", "/admin/v2/namespaces/public/default/retention", "{\"retentionTimeInMinutes\": 60, \"retentionSizeInMB\": -1}");
        call("STANDALONE_HTTP", "PUT", path() + "/partitions", String.valueOf(partitions));
    }

    private PulsarSourceBuilder<String> source() {
        return PulsarSource.builder().setServiceUrl(given("STANDALONE_PULSAR"))
                .setSubscriptionName("flink").setDeserializationSchema(new SimpleStringSchema());
    }

    private static DataStream<String> read(PulsarSourceBuilder<String> source, Configuration configuration) {
        return StreamExecutionEnvironment.createLocalEnvironment(2, configuration).fromSource(source.build(), WatermarkStrategy.noWatermarks(), "source").uid("source");
    }

    /** Appends to each value how many came before it. It fails once, at the first CRASH. */
    private static final class Numbering extends RichMapFunction<String, String> {
        private static final long serialVersionUID = 1;
        private final String job;
        private transient ValueState<Integer> count;

        Numbering(String job) {
            this.job = job;
        }

        @Override
        public void open(Configuration unused) {
            count = getRuntimeContext().getState(new ValueStateDescriptor<>("count", Integer.class));
        }

        @Override
        public String map(String value) throws Exception {
            if (value.equals(CRASH) && CRASHED.add(job)) {
                throw new IllegalStateException("as planned");
            }
            int before = count.value() == null ? 0 : count.value();
            count.update(before + 1);
            return value + " " + before;
        }
    }

    private void startCopying(PulsarSourceBuilder<String> source, Configuration configuration) throws Exception {
        DataStream<String> stream = read(source, configuration);
        stream.keyBy(value -> 0).map(new Numbering(name)).uid("numbering")
                .sinkTo(PulsarSink.builder().setServiceUrl(given("STANDALONE_PULSAR")).setTopics(topic() + "-out")
                        .setSerializationSchema(new SimpleStringSchema()).setDeliveryGuarantee(DeliveryGuarantee.AT_LEAST_ONCE).build()).uid("sink");
        StreamExecutionEnvironment environment = stream.getExecutionEnvironment().enableCheckpointing(200);
        environment.setRestartStrategy(RestartStrategies.fixedDelayRestart(1, 0));
        running = environment.executeAsync(name);
    }

    @Override
    void closeAll() throws Exception {
        if (running != null && !running.getJobExecutionResult().isDone()) {
            running.cancel().get(PATIENCE, SECONDS);
        }
        super.closeAll();
    }

    private Consumer<String> output() throws Exception {
        return keep(consumer(client, Schema.STRING).topic(topic() + "-out").subscribe());
    }

    /** Receives until each of the values has come, and returns the number that the last one to come was given. */
    private static int awaitCopies(Consumer<String> output, List<String> values) throws Exception {
        int number = -1;
        for (Set<String> missing = new HashSet<>(values); !missing.isEmpty(); ) {
            String[] copy = next(output).getValue().split(" ");
            missing.remove(copy[0]);
            number = Integer.parseInt(copy[1]);
        }
        return number;
    }

    /** The source acks what a completed checkpoint covers. */
    private void awaitCheckpoint() throws Exception {
        eventually("a checkpoint covers all", () -> request("STANDALONE_HTTP", "GET", path() + "/partitioned-stats?perPartition=false", "")
                .body().replaceAll("\\s", "").contains("\"msgBacklog\":0,"));
    }

    public void restartFromACheckpoint() throws Exception {
        partition(3);
        Producer<String> producer = producerOf(topic());
        Consumer<String> output = output();
        send(producer, numbers(0, 300));
        startCopying(source().setTopics(topic()).setStartCursor(StartCursor.earliest()), new Configuration());
        same(awaitCopies(output, numbers(0, 300)), 299);
        awaitCheckpoint();

        List<String> later = new ArrayList<>(numbers(300, 600));
        later.add(150, CRASH);
        send(producer, later);
        awaitCopies(output, later);
        holds(CRASHED.contains(name), "the job did not crash");
        awaitCheckpoint();
        producer.send("last");
        same(awaitCopies(output, List.of("last")), 601);
    }

    public void restoreFromASavepoint() throws Exception {
        partition(2);
        Producer<String> producer = producerOf(topic());
        Consumer<String> output = output();
        send(producer, numbers(0, 100));
        startCopying(source().setTopics(topic()).setStartCursor(StartCursor.earliest()), new Configuration());
        awaitCopies(output, numbers(0, 100));
        String savepoint = running.triggerSavepoint(Files.createTempDirectory(name).toUri().toString(), SavepointFormatType.CANONICAL).get(PATIENCE, SECONDS);
        // The job goes on, and acks. The second one must move the subscription back to the savepoint.
        send(producer, numbers(100, 200));
        awaitCopies(output, numbers(100, 200));
        awaitCheckpoint();
        running.cancel().get(PATIENCE, SECONDS);
        running.getJobExecutionResult().handle((result, cancelled) -> result).get(PATIENCE, SECONDS);

        startCopying(source().setTopics(topic()).setStartCursor(StartCursor.earliest()), Configuration.fromMap(Map.of("execution.savepoint.path", savepoint)));
        same(awaitCopies(output, numbers(100, 200)), 199);
    }

    public void addedPartitionsAreFound() throws Exception {
        partition(1);
        send(producerOf(topic()), numbers(0, 10));
        Consumer<String> output = output();
        startCopying(source().setTopics(topic()).setStartCursor(StartCursor.earliest())
                .setConfig(PulsarSourceOptions.PULSAR_PARTITION_DISCOVERY_INTERVAL_MS, 200L), new Configuration());
        awaitCopies(output, numbers(0, 10));
        call("STANDALONE_HTTP", "POST", path() + "/partitions", "2");
        send(producerOf(topic() + "-partition-1"), numbers(10, 20));
        same(awaitCopies(output, numbers(10, 20)), 19);
    }

    public void boundedReadFromAnIdToTheEnd() throws Exception {
        partition(1);
        List<MessageId> ids = send(connect("STANDALONE_PULSAR").newProducer(Schema.STRING).topic(topic()).enableBatching(false).create(), numbers(0, 20));
        PulsarSourceBuilder<String> source = source().setTopicPattern(topic() + ".*")
                .setStartCursor(StartCursor.fromMessageId(ids.get(4), false)).setBoundedStopCursor(StopCursor.latest());
        same(read(source, new Configuration()).executeAndCollect(100), numbers(5, 20));
    }
}
