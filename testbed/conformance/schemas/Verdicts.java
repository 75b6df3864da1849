package org.apache.pulsar.broker.service.schema;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.CompletableFuture.completedFuture;

import com.fasterxml.jackson.core.type.TypeReference;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.OutputStream;
import java.io.PrintStream;
import java.lang.reflect.Field;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executors;
import java.util.concurrent.ScheduledExecutorService;
import java.util.function.Function;
import org.apache.avro.AvroRuntimeException;
import org.apache.avro.Schema;
import org.apache.commons.lang3.tuple.Pair;
import org.apache.logging.log4j.Level;
import org.apache.logging.log4j.core.config.Configurator;
import org.apache.pulsar.broker.PulsarService;
import org.apache.pulsar.broker.ServiceConfiguration;
import org.apache.pulsar.broker.service.schema.exceptions.IncompatibleSchemaException;
import org.apache.pulsar.broker.service.schema.exceptions.InvalidSchemaDataException;
import org.apache.pulsar.broker.service.schema.validator.SchemaRegistryServiceWithSchemaDataValidator;
import org.apache.pulsar.broker.service.schema.validator.StructSchemaDataValidator;
import org.apache.pulsar.broker.stats.PulsarBrokerOpenTelemetry;
import org.apache.pulsar.client.impl.schema.SchemaUtils;
import org.apache.pulsar.common.policies.data.SchemaCompatibilityStrategy;
import org.apache.pulsar.common.protocol.schema.SchemaData;
import org.apache.pulsar.common.protocol.schema.SchemaStorage;
import org.apache.pulsar.common.protocol.schema.SchemaVersion;
import org.apache.pulsar.common.protocol.schema.StoredSchema;
import org.apache.pulsar.common.schema.LongSchemaVersion;
import org.apache.pulsar.common.schema.SchemaType;

/**
 * Verdicts CASES VERDICTS: plays cases against Pulsar's schema registry, with its default settings and no broker around it.
 * Each line of CASES is the steps of one topic, and gets a line with their verdicts. The registry's constructor is private to
 * its package.
 */
@SuppressWarnings("try") // of the close methods that it inherits
public final class Verdicts {
    private static final String TOPIC = "public/default/t";
    private static final ObjectMapper JSON = new ObjectMapper();

    private final Memory storage = new Memory();
    private final SchemaRegistryService registry;

    private Verdicts() throws Exception {
        var checkers = SchemaRegistryService.getCheckers(Host.SETTINGS.getSchemaRegistryCompatibilityCheckers());
        checkers.put(SchemaType.KEY_VALUE, new KeyValueSchemaCompatibilityCheck(checkers));
        registry = SchemaRegistryServiceWithSchemaDataValidator.of(new Registry(storage, checkers),
                Host.SETTINGS.isSchemaJsonAllowLegacyJacksonFormat());
    }

    public static void main(String[] args) throws Exception {
        Configurator.setAllLevels("", Level.OFF);
        Verdicts pulsar = new Verdicts();
        List<String> lines = new ArrayList<>();
        System.setErr(new PrintStream(OutputStream.nullOutputStream())); // it prints the stack of each refusal
        for (String line : Files.readAllLines(Path.of(args[0]))) {
            pulsar.storage.versions.clear();
            List<String> verdicts = new ArrayList<>();
            JSON.readTree(line).forEach(step -> verdicts.add(pulsar.verdict(step)));
            lines.add(String.join(",", verdicts));
        }
        Files.write(Path.of(args[1]), lines);
        System.exit(0);
    }

    private String verdict(JsonNode step) {
        try {
            var strategy = SchemaCompatibilityStrategy.valueOf(step.get("strategy").asText());
            SchemaData schema = schemaOf(step);
            String action = step.get("action").asText();
            if (action.equals("test")) {
                registry.isCompatible(TOPIC, schema, strategy).join();
            } else if (action.equals("consume") && !storage.versions.isEmpty()) {
                registry.checkConsumerCompatibility(TOPIC, schema, strategy).join();
            } else {
                var version = (LongSchemaVersion) registry.putSchemaIfAbsent(TOPIC, schema, strategy).join();
                return action.equals("upload") ? "version " + version.getVersion() : "accepted";
            }
            return "accepted";
        } catch (RuntimeException | StackOverflowError thrown) {
            for (Throwable cause = thrown; cause != null; cause = cause.getCause()) {
                if (cause instanceof InvalidSchemaDataException) {
                    return "invalid";
                } else if (cause instanceof IncompatibleSchemaException) {
                    return "incompatible";
                }
            }
            return "refused";
        }
    }

    private static SchemaData schemaOf(JsonNode step) {
        SchemaType type = SchemaType.valueOf(step.get("type").asText());
        byte[] data = step.path("schema").asText().getBytes(UTF_8);
        if (type == SchemaType.KEY_VALUE && step.has("halves")) {
            byte[] key = step.get("halves").get(0).asText().getBytes(UTF_8), value = step.get("halves").get(1).asText().getBytes(UTF_8);
            data = ByteBuffer.allocate(8 + key.length + value.length).putInt(key.length).put(key).putInt(value.length).put(value).array();
        } else if (type == SchemaType.KEY_VALUE) {
            data = SchemaUtils.convertKeyValueDataStringToSchemaInfoSchema(data);
        }
        Map<String, String> properties = step.has("properties") ? JSON.convertValue(step.get("properties"), new TypeReference<>() {}) : Map.of();
        return SchemaData.builder().type(type).data(data).props(properties).user("").build();
    }

    /**
     * The registry lets in a default that does not fit its field, and then throws whenever it looks for a version of that topic,
     * even for the same schema. This looks again, with the parser that let it in, so that the case goes on to a verdict.
     */
    private static final class Registry extends SchemaRegistryServiceImpl {
        Registry(SchemaStorage storage, Map<SchemaType, SchemaCompatibilityCheck> checkers) throws ReflectiveOperationException {
            super(storage, checkers, Host.unstarted());
        }

        @Override
        public CompletableFuture<SchemaVersion> getSchemaVersionBySchemaData(List<SchemaAndMetadata> versions, SchemaData wanted) {
            try {
                return super.getSchemaVersionBySchemaData(versions, wanted);
            } catch (AvroRuntimeException unfitDefault) {
                return completedFuture(versions.stream()
                        .filter(v -> v.schema.getType() == wanted.getType() && parse(v.schema).equals(parse(wanted)))
                        .map(v -> v.version).findFirst().orElse(null));
            }
        }

        private static Schema parse(SchemaData schema) {
            return new Schema.Parser(StructSchemaDataValidator.COMPATIBLE_NAME_VALIDATOR).setValidateDefaults(false).parse(new String(schema.getData(), UTF_8));
        }
    }

    /** As much of a broker as the registry's statistics need. */
    private static final class Host extends PulsarService {
        static final ServiceConfiguration SETTINGS = new ServiceConfiguration();

        private Host() {
            super(SETTINGS);
        }

        /** A broker's constructor starts dozens of threads, so it is not run. */
        static Host unstarted() throws ReflectiveOperationException {
            Field unsafe = Class.forName("sun.misc.Unsafe").getDeclaredField("theUnsafe");
            unsafe.setAccessible(true);
            return (Host) unsafe.getType().getMethod("allocateInstance", Class.class).invoke(unsafe.get(null), Host.class);
        }

        @Override
        public ScheduledExecutorService getExecutor() {
            return Executors.newSingleThreadScheduledExecutor();
        }

        @Override
        public PulsarBrokerOpenTelemetry getOpenTelemetry() {
            SETTINGS.setClusterName("standalone");
            return new PulsarBrokerOpenTelemetry(SETTINGS, null);
        }
    }

    /** The versions of one topic. */
    private static final class Memory implements SchemaStorage {
        final List<StoredSchema> versions = new ArrayList<>();

        @Override
        public CompletableFuture<SchemaVersion> put(String topic, byte[] schema, byte[] hash) {
            SchemaVersion version = new LongSchemaVersion(versions.size());
            versions.add(new StoredSchema(schema, version));
            return completedFuture(version);
        }

        @Override
        public CompletableFuture<SchemaVersion> put(String topic,
                Function<CompletableFuture<List<CompletableFuture<StoredSchema>>>, CompletableFuture<Pair<byte[], byte[]>>> decide) {
            return decide.apply(getAll(topic)).thenCompose(added -> added == null ? completedFuture(null) : put(topic, added.getLeft(), null));
        }

        @Override
        public CompletableFuture<StoredSchema> get(String topic, SchemaVersion version) {
            long number = version instanceof LongSchemaVersion given ? given.getVersion() : versions.size() - 1;
            return completedFuture(number < 0 ? null : versions.get((int) number));
        }

        @Override
        public CompletableFuture<List<CompletableFuture<StoredSchema>>> getAll(String topic) {
            return completedFuture(versions.stream().map(CompletableFuture::completedFuture).toList());
        }

        @Override
        public CompletableFuture<SchemaVersion> delete(String topic, boolean force) {
            return delete(topic);
        }

        @Override
        public CompletableFuture<SchemaVersion> delete(String topic) {
            throw new UnsupportedOperationException("no step deletes");
        }

        @Override
        public SchemaVersion versionFromBytes(byte[] version) {
            return new LongSchemaVersion(ByteBuffer.wrap(version).getLong());
        }

        @Override
        public void start() {}

        @Override
        public void close() {}
    }
}
