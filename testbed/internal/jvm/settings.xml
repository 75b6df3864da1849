<?xml version="1.0" encoding="UTF-8"?>
<!-- Other projects' POMs name repositories of their own. This sends those requests to Maven Central too. -->
<settings xmlns="http://maven.apache.org/SETTINGS/1.0.0">
  <mirrors>
    <mirror>
      <id>central</id>
      <mirrorOf>*</mirrorOf>
      <url>https://repo.maven.apache.org/maven2</url>
    </mirror>
  </mirrors>
</settings>
